// Search, sorting and pages for the report's tables. Cells are only ever set as text.
"use strict";
const PAGE_SIZE = 20;
const collator = new Intl.Collator(undefined, { numeric: true });
const narrowers = {};

for (const box of document.querySelectorAll(".table")) {
  const find = (selector) => box.querySelector(selector);
  const { columns, rows } = JSON.parse(find("script").textContent);
  const headings = [...box.querySelectorAll("th")];
  let matching = rows, page = 0, concept = null;

  // A word may be anywhere in a row's text. "class:3" asks for exactly that in one column.
  function testFor(word) {
    const [heading, ...rest] = word.split(":");
    const index = columns.findIndex((column) => column.heading === heading);
    if (index >= 0 && rest.length) return (row) => String(row[index]).toLowerCase() === rest.join(":");
    return (row) => row.some((cell) => typeof cell === "string" && cell.toLowerCase().includes(word));
  }

  function filter() {
    const words = find("input").value.toLowerCase().split(/\s+/).filter(Boolean);
    const tests = concept === null ? words.map(testFor) : [(row) => row[0] === concept];
    matching = rows.filter((row) => tests.every((test) => test(row)));
    turnTo(0);
  }

  function turnTo(number) {
    page = number;
    const start = page * PAGE_SIZE, shown = matching.slice(start, start + PAGE_SIZE);
    find("tbody").replaceChildren(...shown.map(rowElement));
    const range = shown.length ? `Rows ${start + 1} to ${start + shown.length} of ${matching.length}` : "No rows";
    find(".count").textContent = matching.length < rows.length ? `${range} that match, among ${rows.length}` : range;
    find(".previous").disabled = page === 0;
    find(".next").disabled = start + PAGE_SIZE >= matching.length;
  }

  function numberText(value, { digits, least }) {
    if (value === null) return "–";
    if (least !== null && value < least) return `<${least}`;
    return Number(value.toFixed(digits)).toFixed(digits); // Rounding first keeps the minus off a zero.
  }

  function rowElement(row) {
    const element = document.createElement("tr");
    row.forEach((value, index) => {
      const cell = element.insertCell(), { digits } = columns[index];
      cell.textContent = digits === null ? value : numberText(value, columns[index]);
      cell.className = digits !== null ? "number" : value.length > 24 ? "long" : "";
    });
    return element;
  }

  function sortBy(index) {
    const isText = columns[index].digits === null, current = headings[index].getAttribute("aria-sort");
    const sign = (current ? current === "descending" : isText) ? 1 : -1;
    headings.forEach((heading) => heading.removeAttribute("aria-sort"));
    headings[index].setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const order = isText ? collator.compare : (a, b) => a - b;
    rows.sort((a, b) => (a[index] === null) - (b[index] === null) || sign * order(a[index], b[index]));
    filter();
  }

  headings.forEach((heading, index) => heading.addEventListener("click", () => sortBy(index)));
  find("input").addEventListener("input", () => { concept = null; filter(); });
  find(".previous").addEventListener("click", () => turnTo(page - 1));
  find(".next").addEventListener("click", () => turnTo(page + 1));
  narrowers[box.id] = (name) => { concept = find("input").value = name; filter(); };
  turnTo(0);
}

for (const link of document.querySelectorAll("a[data-table]")) {
  link.addEventListener("click", () => narrowers[`${link.dataset.table}-table`](link.dataset.concept));
}
