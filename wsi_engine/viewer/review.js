"use strict";
// Adds the slide's own tiles and decisions to a report, whose script has run: its viewer is the one used here.
// Positions are in slide pixels. Every text goes in as text, never as markup.
{
  const svg = (tag, attributes) => {
    const element = document.createElementNS(view.namespaceURI, tag);
    set(element, attributes);
    return element;
  };
  const onSlide = { transform: `scale(${slideScale})` }, tiles = svg("g", { id: "tiles", ...onSlide }), marks = svg("g", { id: "marks", ...onSlide });
  const tool = (key) => $(`#review [data-key="${key}"]`), complain = (text) => ($("#problem").textContent = text);
  const slidePoint = (event) => new DOMPoint(event.clientX, event.clientY).matrixTransform(marks.getScreenCTM().inverse());
  $("#slide").prepend($("#review"));
  $(".verdict").append($("#reviewed"));
  $("#picture").after(tiles);
  view.append(marks);

  async function ask(path, body) {
    const response = await fetch(path, body && { method: "POST", body: JSON.stringify(body) }).catch(() => {
      throw new Error("wsi-engine view has stopped. Start it again, and use its new address.");
    });
    if (!response.ok) throw new Error(await response.text());
    return response.json();
  }

  // Tiles. Those of another step stay beneath until the new ones have all come.

  let slide = { steps: [] }, pause;
  const present = new Map(), loading = new Set();

  function drawTiles() {
    const { left, top, right, bottom } = viewer.getBoundingClientRect();
    const first = slidePoint({ clientX: left, clientY: top }), last = slidePoint({ clientX: right, clientY: bottom });
    const step = slide.steps.find((each) => each >= 0.6 * (last.x - first.x) / (right - left) / devicePixelRatio);
    const wanted = new Set(), side = step * slide.tilePx, size = [width / slideScale[0], height / slideScale[1]].map(Math.round);
    if (step * slideScale[0] < 1) { // else the overview is as fine
      for (let row = Math.max(0, Math.floor(first.y / side)); row * side < Math.min(last.y, size[1]); row++) {
        for (let column = Math.max(0, Math.floor(first.x / side)); column * side < Math.min(last.x, size[0]); column++) {
          const href = `tiles/${step}/${column}/${row}.jpg`, [x, y] = [column * side, row * side];
          wanted.add(href);
          if (present.has(href)) continue;
          const [width, height] = [size[0] - x, size[1] - y].map((rest) => Math.min(side, Math.ceil(rest / step) * step));
          const tile = svg("image", { x, y, width, height, href, preserveAspectRatio: "none" });
          tile.onload = tile.onerror = ({ type }) => {
            if (type === "error") {
              tile.remove();
              complain("A part of the slide did not load, and is shown blurred. Reload the page.");
            }
            loading.delete(href);
            if (!loading.size) drawTiles();
          };
          present.set(href, tiles.appendChild(tile));
          loading.add(href);
        }
      }
    }
    for (const [href, tile] of present) {
      if (wanted.has(href) || (loading.size && !loading.has(href))) continue;
      tile.remove();
      present.delete(href);
      loading.delete(href);
    }
  }

  new MutationObserver(() => (pause ??= setTimeout(() => {
    pause = null;
    drawTiles();
  }, 80))).observe(view, { attributeFilter: ["viewBox"] });

  ask("slide").then((answer) => {
    slide = answer;
    tool("b").disabled = !slide.previous;
    tool("s").disabled = !slide.next;
    if (slide.problem) return complain(`Only the overview can be shown. ${slide.problem}`);
    $("#detail").replaceChildren();
    $("#overview")?.remove();
    drawTiles();
  }, (error) => complain(error.message));

  // Findings and decisions.

  let state = { findings: [], classes: [], decisions: {} }, at = -1, sketch = null, saving = Promise.resolve();
  const classOf = (label) => state.classes.find((each) => each.label === label) ?? { name: label, colour: "#000" };
  const told = ({ kind, label }) => (kind === "reclassified" || kind === "added" ? `${kind} as ${classOf(label).name}` : kind);

  function show() {
    const finding = state.findings[at], decided = state.decisions[finding?.decision], count = state.findings.length;
    const place = finding ? `${at + 1} of ${count}: ${finding.title}${decided ? ` · ${told(decided)}` : ""}` : `${count} finding${count === 1 ? "" : "s"}`;
    $("#finding").textContent = !sketch ? place : sketch.length ? "Now choose its class." : "Drag around the tissue. Esc cancels.";
    $("#reviewed").textContent = state.outcome;
    viewer.classList.toggle("drawing", Boolean(sketch));
    tool("o").ariaPressed = Boolean(sketch);
    tool("c").disabled = tool("d").disabled = Boolean(sketch) || !finding?.region;
    tool("u").disabled = Boolean(sketch) || !decided;
    for (const button of $$("#classes button")) {
      button.disabled = sketch ? !sketch.length : !finding;
      button.ariaPressed = !sketch && decided?.label === button.value;
    }
    marks.replaceChildren(...state.findings.map((each) => {
      const decision = state.decisions[each.decision], cell = $(`tr[data-region="${each.region}"] td:last-child`);
      if (cell) {
        cell.dataset.own ??= cell.textContent;
        cell.textContent = decision ? (decision.kind === "reclassified" ? `now ${classOf(decision.label).name}` : decision.kind) : cell.dataset.own;
      }
      const stroke = decision ? classOf(decision.label).colour : "none";
      return svg("path", { d: each.path, "fill-rule": "evenodd", stroke, class: decision?.kind ?? "" });
    }), svg("path", { stroke: "#00e5ff", d: sketch?.length ? `M${sketch.join(" ")}Z` : "" }));
  }

  function choose(index) {
    if (!state.findings[index]) return;
    const { box, region } = state.findings[(at = index)], place = document.createElement("i");
    Object.assign(place.dataset, { box: box.join(" ") }, region && { region });
    sketch = null;
    goTo(place);
    show();
  }

  /** Changes go one at a time, in the order in which they were made. */
  function save(label) {
    const outline = sketch, chosen = state.findings[at], index = at;
    sketch = null;
    saving = saving.then(async () => {
      const { region, decision } = state.findings[index] ?? {};
      state = await ask("decisions", { key: $("#review").dataset.result, label, ...(outline ? { outline } : { region, decision }) });
      if (at === index && (outline || !chosen.region)) at = label ? state.findings.length - 1 : -1; // the newest is last
      if ($("#problem").textContent.startsWith("Not saved")) complain("");
    }).catch((error) => complain(`Not saved. ${error.message}`)).then(show);
  }

  const actions = {
    n: () => choose(at + 1),
    p: () => choose(at - 1),
    s: () => saving.then(() => (location.href = `${slide.next}#first`)),
    b: () => saving.then(() => (location.href = `${slide.previous}#first`)),
    c: () => save(state.findings[at].label),
    d: () => save(state.classes[0].label),
    u: () => save(null),
    o: () => {
      sketch = sketch ? null : [];
      at = -1;
      for (const each of $$(".selected")) each.classList.remove("selected");
      show();
    },
    h: () => {
      const isHidden = tool("h").ariaPressed !== "true";
      tool("h").ariaPressed = isHidden;
      $("#tint").style.display = isHidden ? "none" : "";
    },
  };
  tool("b").disabled = tool("s").disabled = true;
  for (const [key, action] of Object.entries(actions)) tool(key).addEventListener("click", action);
  addEventListener("keydown", (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey || $("dialog[open]")) return;
    if (event.key === "Escape" && sketch) actions.o();
    if (/^\w$/.test(event.key)) tool(event.key.toLowerCase())?.click();
  });
  // The page's own links to regions choose them too. Any other place is not the finding that a key would decide.
  for (const link of $$("[data-box]")) {
    (link.matches("figure") ? $("figcaption button", link) : link).addEventListener("click", () => {
      const region = Number(link.dataset.region ?? (link.matches("figure") ? NaN : $("button", link)?.textContent ?? link.textContent));
      at = state.findings.findIndex((each) => each.region === region);
      show();
    });
  }

  // While an outline is drawn, the pointer does not reach the viewer. Otherwise a click chooses what is under it.
  let pressed = null;
  viewer.addEventListener("pointerdown", (event) => {
    if (event.button || !view.contains(event.target)) return;
    pressed = event;
    if (!sketch) return;
    event.stopPropagation();
    viewer.setPointerCapture(event.pointerId);
    sketch = [];
  }, true);
  viewer.addEventListener("pointermove", (event) => {
    if (!sketch || !pressed) return;
    const { x, y } = slidePoint(event);
    sketch.push([Math.round(x), Math.round(y)]);
    set(marks.lastChild, { d: `M${sketch.join(" ")}Z` });
  }, true);
  addEventListener("pointerup", (event) => {
    const isClick = pressed && distance(pressed, event) < 4;
    pressed = null;
    if (sketch) {
      if (sketch.length < 3) sketch = [];
      show();
    } else if (isClick) {
      const point = slidePoint(event), index = state.findings.findIndex((_, each) => marks.children[each].isPointInFill(point));
      if (index >= 0 && index !== at) choose(index);
    }
  });

  ask("decisions").then((answer) => {
    state = answer;
    state.classes.forEach(({ label, name, colour }, index) => {
      const button = Object.assign(document.createElement("button"), { className: "chip", value: label, onclick: () => save(label) });
      button.append(Object.assign(document.createElement("i"), { className: "swatch", style: `background: ${colour}` }), name);
      if (index < 9) button.append(Object.assign(document.createElement("kbd"), { ariaHidden: "true", textContent: (button.dataset.key = index + 1) }));
      $("#classes").append(button);
    });
    tool("o").disabled = !state.classes.length;
    show();
    if (location.hash === "#first") choose(0);
  }, (error) => complain(error.message));
  show();
}
