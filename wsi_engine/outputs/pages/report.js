"use strict";
// The page is whole without this script, which adds moving about. Positions are in the picture's pixels.
const $ = (selector, within = document) => within.querySelector(selector);
const $$ = (selector) => [...document.querySelectorAll(selector)];
const facts = JSON.parse($("#facts").textContent);
const { width, height, umPerPx, slideScale } = facts;
const viewer = $("#viewer"), view = $("#view"), heat = $("#heat");
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);
const set = (element, attributes) => Object.entries(attributes).forEach((pair) => element.setAttribute(...pair));
let x = width / 2, y = height / 2, zoom = 1;

/** The picture's pixels in one of the screen's, when all of it is in sight. */
const fitted = () => Math.max(width / viewer.clientWidth, height / viewer.clientHeight);
/** Close enough to give one pixel of the slide two of the screen. */
const limited = (wanted) => clamp(wanted, 1, Math.max(4, 2 * fitted() / slideScale[0]));

function draw() {
  if (!viewer.clientWidth) return; // in a hidden frame
  const px = fitted() / zoom;
  const marginX = Math.min(width, viewer.clientWidth * px) / 2, marginY = Math.min(height, viewer.clientHeight * px) / 2;
  x = clamp(x, marginX, width - marginX);
  y = clamp(y, marginY, height - marginY);
  set(view, { viewBox: [x - width / zoom / 2, y - height / zoom / 2, width / zoom, height / zoom].join(" ") });
  viewer.style.setProperty("--px", fitted());
  view.style.setProperty("--px", px);
  viewer.classList.toggle("zoomed", zoom > 1);
  for (const tag of $$("[data-side]")) tag.classList.toggle("crowded", tag.dataset.side * slideScale[0] < 50 * px);
  for (const hatch of $$("pattern")) set(hatch, { patternTransform: `rotate(45) scale(${px})` });

  const longestUm = 140 * px * umPerPx, power = 10 ** Math.floor(Math.log10(longestUm));
  const um = power * [5, 2, 1, 0.5].find((step) => step * power <= longestUm);
  set($("#ruler rect"), { width: um / umPerPx * zoom });
  $("#ruler text").textContent = um < 1000 ? `${um} µm` : `${um / 1000} mm`;
}

const pointAt = (event) => new DOMPoint(event.clientX, event.clientY).matrixTransform(view.getScreenCTM().inverse());

function zoomBy(factor, around = { x, y }) {
  const next = limited(zoom * factor);
  x = around.x + (x - around.x) * zoom / next;
  y = around.y + (y - around.y) * zoom / next;
  zoom = next;
  draw();
}

function moveBy(screenX, screenY) {
  x += screenX * fitted() / zoom;
  y += screenY * fitted() / zoom;
  draw();
}

function boxOf(element) {
  const [left, top, right, bottom] = element.dataset.box.split(" ").map((edge, at) => edge * slideScale[at % 2]);
  return { x: left, y: top, width: right - left, height: bottom - top };
}

/** Bring a box into the middle, to fill this share of the viewer, and mark all that stands for its region. */
function goTo(element, share = 0.7) {
  const box = boxOf(element);
  x = box.x + box.width / 2;
  y = box.y + box.height / 2;
  zoom = limited(share * fitted() * Math.min(viewer.clientWidth / box.width, viewer.clientHeight / box.height));
  draw();
  const { region } = element.dataset, row = $(`tr[data-region="${region}"]`);
  set($("#selection"), region && !element.matches("figure") ? { width: 0 } : box);
  for (const each of $$("[data-box], [data-region]")) each.classList.toggle("selected", region ? each.dataset.region === region : each === element);
  if (row && row !== element) row.closest(".scroll").scrollTop = row.offsetTop - 100;
  $("#slide").scrollIntoView({ block: "nearest" });
}

// Mouse, touch and keys.

const pointers = new Map();
const distance = (a, b) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY);
view.addEventListener("pointerdown", (event) => {
  if (event.button) return;
  view.setPointerCapture(event.pointerId);
  pointers.set(event.pointerId, event);
  readOut(pointAt(event));
});
view.addEventListener("pointermove", (event) => {
  const before = pointers.get(event.pointerId);
  if (!before) return readOut(pointAt(event));
  const other = [...pointers.values()].find((each) => each !== before);
  if (other) zoomBy(distance(event, other) / distance(before, other) || 1, pointAt(other));
  else moveBy(before.clientX - event.clientX, before.clientY - event.clientY);
  pointers.set(event.pointerId, event);
});
view.addEventListener("lostpointercapture", (event) => pointers.delete(event.pointerId));
view.addEventListener("mouseleave", () => ($("#readout").textContent = ""));
view.addEventListener("dblclick", (event) => zoomBy(2, pointAt(event)));
viewer.addEventListener("wheel", (event) => {
  // The page scrolls on where there is nothing to zoom out of, or the viewer is only passing by.
  if (!event.ctrlKey && zoom === 1 && (event.deltaY > 0 || viewer.getBoundingClientRect().top < 0)) return;
  event.preventDefault();
  zoomBy(2 ** (-clamp(event.deltaY * (event.ctrlKey || event.deltaMode ? 8 : 1), -150, 150) / 300), pointAt(event));
}, { passive: false });
viewer.addEventListener("keydown", (event) => {
  const step = { ArrowLeft: [-80, 0], ArrowRight: [80, 0], ArrowUp: [0, -80], ArrowDown: [0, 80] }[event.key];
  const factor = { "+": 2, "=": 2, "-": 0.5, 0: 0 }[event.key];
  if (event.ctrlKey || event.metaKey || event.altKey || (!step && factor === undefined)) return;
  event.preventDefault();
  if (step) moveBy(...step);
  else zoomBy(factor);
});
for (const button of $$("[data-zoom]")) button.addEventListener("click", () => zoomBy(+button.dataset.zoom));
for (const place of $$("[data-box]:not(figure)")) place.addEventListener("click", () => goTo(place));

// Paper shows the whole slide, since nothing on it would say what part a crop is.
let onScreen;
addEventListener("beforeprint", () => {
  onScreen = [x, y, zoom];
  zoomBy(0);
});
addEventListener("afterprint", () => {
  [x, y, zoom] = onScreen;
  draw();
});

// The heatmap.

const allClasses = heat.getAttribute("href"), slider = $("#opacity");
const opacities = { classes: slider.value, probability: 0.7 }; // a ramp needs more to be read over the stain
let mode = "classes";
function fade(opacity) {
  slider.value = opacities[mode] = opacity;
  set($("#tint"), { opacity });
}
$("[role=radiogroup]").addEventListener("change", ({ target: { value } }) => {
  set(heat, { href: value ? facts.maps[value].src : allClasses });
  mode = value ? "probability" : "classes";
  fade(opacities[mode]);
  $("#class-key").hidden = Boolean(value);
  $("#ramp").hidden = !value;
  if (!value) return;
  const { name, range } = facts.maps[value];
  $("#ramp b").textContent = facts.areValues ? `${name}:` : `Probability of ${name}:`;
  $$("#ramp span").forEach((end, at) => (end.textContent = +range[at].toPrecision(4)));
});
slider.addEventListener("input", () => fade(slider.value));
$("#lines").addEventListener("change", ({ target }) => ($("#outlines").style.display = target.checked ? "" : "none"));

const percents = new Map(facts.ramp.map((rgb, percent) => [`${rgb},255`, percent]));
const maps = facts.maps.map(({ src }) => Object.assign(new Image(), { src }));
const probe = Object.assign(document.createElement("canvas"), { width: 1, height: 1 }).getContext("2d", { willReadFrequently: true });

const leftOut = $$("[data-left-out]").map((mask) => Object.assign(new Image(), { src: mask.getAttribute("href"), alt: mask.dataset.leftOut }));

function colourAt(point, image, extent) {
  probe.clearRect(0, 0, 1, 1);
  probe.drawImage(image, -Math.floor(point.x / extent.width * image.width), -Math.floor(point.y / extent.height * image.height));
  return probe.getImageData(0, 0, 1, 1).data;
}

/** Name the likeliest classes of the cell at a point, the chosen value, or why the point was left out. */
function readOut(point) {
  const reason = leftOut.findLast((mask) => colourAt(point, mask, facts)[0]);
  if (reason) {
    $("#readout").textContent = reason.alt;
    return;
  }
  const found = maps.map((map, at) => ({ ...facts.maps[at], percent: percents.get(String(colourAt(point, map, heat.getBBox()))) }));
  if (facts.areValues) {
    const { name, percent, range: [low, high] } = found[$("[name=layer]:checked").value];
    $("#readout").textContent = percent === undefined ? "" : `${name} ≈ ${+(low + (high - low) * percent / 100).toPrecision(3)}`;
    return;
  }
  const likeliest = found.filter((each) => each.percent).sort((a, b) => b.percent - a.percent).slice(0, 4);
  $("#readout").textContent = likeliest.map((each) => `${each.name} ${(each.percent / 100).toFixed(2)}`).join(" · ");
}

// The close-ups, which also lie in their places on the slide.

for (const figure of $$("figure")) {
  const { src } = $("img", figure), inset = document.createElementNS(view.namespaceURI, "image");
  set(inset, { ...boxOf(figure), href: src, preserveAspectRatio: "none" });
  $("#detail").append(inset);
  $("figcaption button", figure).addEventListener("click", () => goTo(figure, 0.4));
  $("button", figure).addEventListener("click", () => {
    $("dialog img").src = src;
    $("dialog span").textContent = $("figcaption span", figure).innerText;
    $("dialog").showModal();
  });
}
$("dialog")?.addEventListener("click", () => $("dialog").close());

for (const control of $$(".screen")) control.hidden = control.id === "controls" && !$("#areas, #values");
new ResizeObserver(draw).observe(viewer);
