"use strict";
// The page is complete without this: it only filters and opens what is already there.
const form = document.getElementById("filters");
const controls = form.elements;
const records = [...document.querySelectorAll(".record")];
const texts = records.map((record) => record.textContent.toLowerCase());
const bars = new Map([...document.querySelectorAll(".bars a")].map((bar) => [bar.hash.slice(1), bar]));

function matches(record, text) {
  const exact = ["tone", "kind", "task"].every((name) => ["", record.dataset[name]].includes(controls[name].value));
  const words = controls.search.value.toLowerCase().split(/\s+/);
  return exact && record.dataset.severity >= controls.severity.value && words.every((word) => text.includes(word));
}

function filter() {
  let shown = 0;
  records.forEach((record, index) => {
    record.hidden = !matches(record, texts[index]);
    bars.get(record.id)?.classList.toggle("faded", record.hidden);
    shown += !record.hidden;
  });
  controls.shown.value = `${shown} of ${records.length}`;
  document.getElementById("nothing").hidden = shown > 0;
}

function reveal() {
  const target = document.getElementById(location.hash.slice(1));
  if (target instanceof HTMLDetailsElement) {
    target.hidden = false;
    target.open = true;
    target.scrollIntoView({ block: "nearest" });
  }
}

// report.html?search=push&tone=refused opens with those filters set.
for (const [name, value] of new URLSearchParams(location.search)) {
  if (["search", "tone", "severity", "kind", "task"].includes(name)) controls[name].value = value;
}
controls.expand.addEventListener("click", () => {
  const open = controls.expand.textContent === "Expand all";
  for (const record of records) record.open = open && !record.hidden;
  controls.expand.textContent = open ? "Collapse all" : "Expand all";
});
form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
window.addEventListener("hashchange", reveal);
form.hidden = false;
filter();
reveal();
