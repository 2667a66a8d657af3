// Follows links within the page, and leads back to where the reader came from.
let origin = null;

function reveal(element, block) {
  for (let each = element; each; each = each.parentElement.closest("details")) {
    if (each.tagName === "DETAILS") each.open = true;
  }
  if (!element.matches("a, button, summary")) element.tabIndex = -1;
  element.scrollIntoView({ block });
  element.focus({ preventScroll: true });
}

// In a notebook's frame, the browser would take a link to "#id" for one to the notebook.
on("click", "a[href^='#']", (link, event) => {
  event.preventDefault();
  const id = link.getAttribute("href").slice(1), { zoom, back } = link.dataset;
  if (back !== undefined && origin?.link.isConnected && $(origin.id)?.contains(link)) {
    location.hash = id;
    return reveal(origin.link, "center");
  }
  if (!$(id)) return;
  const run = $(id).closest("[data-run]");
  if (run) showRun(Number(run.dataset.run), true);
  if (zoom) zoomTo(...zoom.split(" ").map(Number));
  origin = { link, id };
  location.hash = id;
  reveal($(id), "start");
});

if (location.hash && $(location.hash.slice(1))) requestAnimationFrame(() => reveal($(location.hash.slice(1)), "start"));
