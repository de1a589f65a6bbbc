"use strict";
// Rows arrive most severe first. Every text goes in as text, never as markup.
const $ = (selector) => document.querySelector(selector);
const { rows, severalModels } = JSON.parse($("#rows").textContent);
const PAGE = 60;
const FIGURES = { score: "Score", lesion: "Lesion mm²", tissue: "Tissue mm²" };
const body = $("tbody"), headers = [...document.querySelectorAll("[data-sort]")];
const fold = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase().replace(/[\s_-]+/g, " ").trim();
const byName = new Intl.Collator(undefined, { numeric: true }).compare;
let shown = [];

function make(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

const swatch = (row) => row.colour && make("i", { className: "swatch", style: `background: ${row.colour}` });

const groups = new Map([["all", { name: "All", rows }]]);
const addGroup = (key, name) => rows.some((row) => row[key]) && groups.set(key, { name, rows: rows.filter((row) => row[key]) });
addGroup("carcinoma", "any carcinoma");
rows.forEach((row, at) => {
  row.severity = [-at];
  const key = `${row.status}:${row.outcome}`;
  if (!groups.has(key)) groups.set(key, { name: row.outcome, sample: row, rows: [] });
  groups.get(key).rows.push(row);
});
addGroup("review", "needs review");
addGroup("reviewed", "reviewed");

// In a search these words ask for a result. Notes use them too, of slides that do not have it.
const meanings = new Map(rows.filter((row) => row.label).map(({ label }) => [fold(label), (row) => row.label === label]));
for (const [name, key] of [["carcinoma", "carcinoma"], ["needs review", "review"]]) {
  const isLabel = meanings.get(name);
  meanings.set(name, (row) => row[key] || isLabel?.(row));
}

/** The tests that a row must all pass. */
function parseSearch(search) {
  let rest = ` ${fold(search)} `;
  const tests = [];
  for (const [phrase, test] of [...meanings].sort(([a], [b]) => b.length - a.length)) {
    if (rest.includes(` ${phrase} `)) tests.push((row) => test(row) || fold(row.name).includes(phrase));
    rest = rest.replaceAll(` ${phrase} `, " ");
  }
  const text = (row) => (row.text ??= fold([row.name, row.outcome, row.scope, row.note, row.reviewed, severalModels ? row.model : ""].join(" ")));
  return [...tests, ...rest.split(" ").map((word) => (row) => text(row).includes(word))];
}

// The choices live in the address. The tab keeps them too, with the place in the list, for the way back from a report.
let left = {};
try {
  left = JSON.parse(sessionStorage[location.pathname] ?? "{}");
  addEventListener("pagehide", () => (sessionStorage[location.pathname] = JSON.stringify({ state, drawn: body.rows.length, scrollY })));
} catch { /* the browser allows no storage */ }
const state = { show: "all", search: "", sort: "severity", order: "descending", ...left.state, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
if (!groups.has(state.show)) state.show = "all";

function rowElement(row) {
  const link = (content, properties) => row.folder ? make("a", { href: `./${row.folder}/report.html`, ...properties }, content) : content;
  const picture = row.folder && make("img", { loading: "lazy", alt: "", src: `./${row.folder}/thumbnail.jpg` });
  return make("tr", { className: row.status },
    make("td", { className: "picture" }, picture && link(picture, { tabIndex: -1, ariaHidden: "true" })),
    make("td", { className: "name" }, link(row.name)),
    make("td", { className: "result" },
      make("b", {}, swatch(row), row.outcome),
      row.review && make("span", { className: "badge" }, "needs review"), " ",
      make("small", {}, [row.scope, severalModels && row.model].filter(Boolean).join(" · ")),
      row.reviewed && make("div", { className: "reviewed" }, row.reviewed)),
    ...Object.entries(FIGURES).map(([key, name]) => {
      const cell = make("td", { className: "number" }, row[key]?.[1]);
      cell.dataset.name = name;
      return cell;
    }),
    make("td", { className: "note" }, row.note));
}

function drawMore(count = PAGE) {
  for (const row of shown.slice(body.rows.length, body.rows.length + count)) body.append(rowElement(row));
  $("#more button").hidden = body.rows.length === shown.length;
}

function update(changes) {
  Object.assign(state, changes);
  const tests = parseSearch(state.search), sign = state.order === "ascending" ? 1 : -1;
  const byFigure = (a, b) => (a && b ? sign * (a[0] - b[0]) : !a - !b); // a slide without the figure goes last
  shown = groups.get(state.show).rows.filter((row) => tests.every((test) => test(row)));
  shown.sort((a, b) => (state.sort === "name" ? sign * byName(a.name, b.name) : byFigure(a[state.sort], b[state.sort])));
  for (const header of headers) header.parentElement.ariaSort = header.dataset.sort === state.sort ? state.order : null;
  const total = `${rows.length.toLocaleString("en")} file${rows.length === 1 ? "" : "s"}.`;
  $("#count").textContent = shown.length < rows.length ? `${shown.length.toLocaleString("en")} of ${total}` : total;
  body.replaceChildren();
  drawMore();
  if (changes) history.replaceState(null, "", `#${new URLSearchParams(state)}`);
}

for (const [key, { name, sample, rows: members }] of groups) {
  const input = make("input", { type: "radio", name: "show", checked: key === state.show, onchange: () => update({ show: key }) });
  const count = make("b", {}, members.length.toLocaleString("en"));
  $("#filters").append(make("label", { className: `chip ${sample?.status ?? ""}` }, input, sample && swatch(sample), name, " ", count));
}
for (const { dataset: { sort }, parentElement } of headers) {
  parentElement.addEventListener("click", () => {
    const ascending = sort === state.sort ? state.order !== "ascending" : sort === "name";
    update({ sort, order: ascending ? "ascending" : "descending" });
  });
}
$("#search").value = state.search;
$("#search").addEventListener("input", ({ target }) => update({ search: target.value }));
$("#more button").addEventListener("click", () => drawMore());
new IntersectionObserver((seen) => seen.at(-1).isIntersecting && drawMore(), { rootMargin: "600px" }).observe($("#more"));
addEventListener("beforeprint", () => drawMore(Infinity));
history.scrollRestoration = "manual";
update();
drawMore(left.drawn - PAGE > 0 ? left.drawn - PAGE : 0);
scrollTo(0, left.scrollY);
