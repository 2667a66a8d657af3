// Keeps a served page current, and says so when it cannot. A file says how old it is.
const POLL_MS = 2000, PATIENCE_MS = 15000;
const shownParts = {};

function showParts(parts) {
  for (const [name, html] of Object.entries(parts)) {
    if (shownParts[name] === html) continue;
    const template = make("template", {});
    template.innerHTML = shownParts[name] = html;
    sortTable(template.content);
    patch($(`part-${name}`), [...template.content.childNodes]);
  }
}

// Polls, one request at a time. Returns a function that asks again without waiting.
function follow(address, show) {
  let wake = () => {}, isUrgent = false, updated = new Date();
  const warn = (reason) => {
    $("offline").textContent = `This page shows the state of ${updated.toLocaleString()}, and is not being updated: ${reason}`;
    $("offline").hidden = !reason;
    document.body.classList.toggle("is-stale", Boolean(reason));
    if (reason) document.title = $("as-of").textContent = "Not updated";
  };
  const ask = async () => {
    const overdue = setTimeout(warn, PATIENCE_MS, "the server is slow to answer.");
    try {
      const asked = address();
      const response = await fetch(asked).catch(() => null);
      if (!response?.ok) return warn(response ? await response.text() : "the server does not answer.");
      const answer = await response.json();
      document.title = `${answer.title} · stepwatch`;
      show(answer, asked);
      isUrgent ||= answer.is_reading;
      updated = new Date();
      $("as-of").textContent = `Live, as of ${updated.toLocaleTimeString()}`;
      warn("");
    } catch (error) {
      warn(`${error}`);
    } finally {
      clearTimeout(overdue);
    }
  };
  const hurry = () => {
    isUrgent = true;
    wake();
  };
  (async () => {
    for (;;) {
      isUrgent = false;
      await ask();
      if (!isUrgent) await new Promise((resolve) => setTimeout(wake = resolve, POLL_MS));
    }
  })();
  // A browser slows the timers of a hidden tab.
  document.addEventListener("visibilitychange", hurry);
  return hurry;
}

function showAge(element) {
  const minutes = Math.floor((Date.now() / 1000 - element.dataset.ageOf) / 60);
  const [amount, unit] = minutes < 120 ? [minutes, "minute"] : minutes < 2880 ? [minutes / 60, "hour"] : [minutes / 1440, "day"];
  if (minutes > 0) element.textContent = `, ${new Intl.RelativeTimeFormat("en").format(-Math.floor(amount), unit)}`;
  setTimeout(showAge, 30000, element);
}
all("[data-age-of]").forEach(showAge);
