// Sorts the table of runs by any column.
let sorting = null;

function sortTable(within) {
  const head = sorting && within.querySelector(`.sortable #${sorting.id}`);
  if (!head) return;
  all("th", head.parentElement).forEach((each) => each.removeAttribute("aria-sort"));
  head.setAttribute("aria-sort", sorting.sign > 0 ? "ascending" : "descending");
  const isNumeric = head.classList.contains("number");
  const body = head.closest("table").tBodies[0];
  const keyed = [...body.rows].map((row) => {
    const cell = row.cells[head.cellIndex];
    const text = cell.dataset.text ?? cell.textContent.trim();
    const value = "value" in cell.dataset ? Number(cell.dataset.value) : null;
    // Empty cells and NaN come last, whichever way it sorts.
    return { row, text, value, isLast: !text || (isNumeric && value === null) };
  });
  keyed.sort((a, b) => a.isLast - b.isLast || sorting.sign * (
    a.value !== null && b.value !== null ? a.value - b.value : a.text.localeCompare(b.text, "en", { numeric: true })));
  body.replaceChildren(...keyed.map((each) => each.row));
}

on("click", ".sortable th button", (button) => {
  const { id } = button.parentElement;
  sorting = { id, sign: sorting?.id === id ? -sorting.sign : 1 };
  sortTable(document);
});
