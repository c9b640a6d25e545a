"""One evaluation: a frozen plan, the examples kept from a validation, and the analyses run on them."""
