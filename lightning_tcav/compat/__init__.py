"""Every private name of torch and Lightning that the package touches. tests/test_compat.py guards each."""
