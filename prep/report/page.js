"use strict";
// Users' text reaches the page only as text nodes, and a command only inside the shell's single quotes.
const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en-US");
const shellWord = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const NO_BIN = 255;

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

for (const box of document.querySelectorAll(".command")) {
  const [code, button] = box.children;
  button.onclick = async () => {
    getSelection().selectAllChildren(code);
    // A page that is served without TLS has no clipboard object.
    await (navigator.clipboard?.writeText(code.textContent) ?? document.execCommand("copy"));
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
}

// Each kind of chart says which bins it `keeps`, and gives that as an SQL `condition`, or null if it keeps all.
function numberChart(column, note) {
  const bins = column.counts.length, tallest = Math.max(...column.counts);
  const slider = make("input", { type: "range", min: 0, max: bins, value: 0, ariaLabel: column.title });
  const side = make("select", { ariaLabel: "The side that stays" }, new Option("keep higher"), new Option("keep lower"));
  const high = () => side.selectedIndex === 0;
  const cut = () => (high() ? Math.min(slider.value, bins - 1) : Math.max(slider.value, 1));
  const idle = () => cut() === (high() ? 0 : bins);
  let wasIdle = true;
  slider.oninput = () => ((slider.value = cut()), (wasIdle = idle()));
  side.oninput = () => wasIdle && (slider.value = high() ? 0 : bins);

  const bars = column.counts.map((samples) => {
    const bar = make("div", { className: "bar" });
    bar.style.height = samples ? `${2 + (98 * samples) / tallest}%` : 0;
    return bar;
  });
  const most = Math.max(...column.labels.map((label) => label.length)) > 6 ? 3 : 7;
  const every = [1, 2, 5, 10, 20, 25, 50].find((step) => bins / step <= most);
  const roundness = (first) => column.labels.filter((_, bin) => bin % every === first).slice(0, 2).join("").replaceAll("0", "").length;
  const [first] = [...Array(Math.min(every, bins - every + 1)).keys()].sort((a, b) => roundness(a) - roundness(b));
  const ticks = column.labels.flatMap((label, bin) => {
    if (bin % every !== first) return [];
    // Where there are few bars, each stands for one value, and not for those up to the next.
    const tick = make("span", {}, label), at = (bin + (bins <= 24) / 2) / bins;
    tick.style.left = `${100 * at}%`;
    tick.style.setProperty("--at", at < 0.08 ? "0%" : at > 0.92 ? "100%" : "50%");
    return tick;
  });
  const scale = make("small", { className: "tallest" }, make("span", {}, note), `${count(tallest)} in the tallest bar`);
  return {
    bars,
    controls: [side],
    body: [
      make("div", { className: "plot" }, scale, ...bars, slider),
      make("div", { className: "axis" }, ...ticks),
    ],
    keeps: (bin) => idle() || (bin !== NO_BIN && bin >= cut() === high()),
    condition: () => (idle() ? null : `${column.sql} ${high() ? ">=" : "<"} ${column.literals[cut()]}`),
    nearestFirst: (shown, kept) => (kept === high() ? shown : shown.toReversed()),
    reset: () => ((side.selectedIndex = slider.value = 0), (wasIdle = true)),
  };
}

function textChart(column, note) {
  const tallest = Math.max(...column.counts), bars = [];
  const boxes = column.labels.map(() => make("input", { type: "checkbox", checked: true }));
  const body = column.counts.flatMap((samples, bin) => {
    if (!samples) return [];
    bars[bin] = make("div", { className: "bar" });
    bars[bin].style.width = `${(100 * samples) / tallest}%`;
    const box = boxes[bin] ?? make("input", { type: "checkbox", checked: true, disabled: true });
    const name = bin < boxes.length ? make("bdi", {}, column.labels[bin]) : make("i", {}, "all others");
    return make("label", { className: "value" }, box, name, bars[bin], make("small", {}, count(samples)));
  });
  const dropped = () => column.literals.filter((_, bin) => !boxes[bin].checked);
  return {
    bars,
    controls: [make("small", {}, note)],
    body,
    keeps: (bin) => boxes[bin]?.checked ?? true,
    condition: () => (dropped().length ? `coalesce(${column.sql} NOT IN (${dropped().join(", ")}), true)` : null),
    nearestFirst: (shown) => shown.toSorted(([a], [b]) => a - b),
    reset: () => boxes.forEach((box) => (box.checked = true)),
  };
}

function thresholds({ columns, total, where, command, noun }) {
  const charts = columns.map((column) => {
    const note = column.note + (column.missing ? `, ${count(column.missing)} without` : "");
    const chart = { column, ...(column.ordered ? numberChart : textChart)(column, note) };
    const title = make("figcaption", {}, make("b", {}, column.title), ...chart.controls);
    chart.figure = make("figure", { className: "chart" }, title, ...chart.body);
    chart.figure.oninput = chart.figure.onpointerdown = () => update(chart);
    chart.drawn = column.drawn.match(/../g).map((digits) => parseInt(digits, 16));
    return chart;
  });
  let chosen = charts[0];

  const keptBy = ({ column, keeps }) =>
    column.counts.reduce((sum, samples, bin) => sum + samples * keeps(bin), column.missing * keeps(NO_BIN));

  function showCards(id, title, shown) {
    const { column } = chosen, grid = byId(id);
    const across = getComputedStyle(grid).gridTemplateColumns.split(" ").length;
    const cards = shown.slice(0, across * (across < 4 || innerHeight > 1050 ? 2 : 1)).flatMap(([number, bin, value]) => {
      const card = byId(`sample-${number}`).content.firstElementChild.cloneNode(true);
      card.querySelector(".remark").textContent = column.ordered ? value : (column.labels[bin] ?? "other");
      return card;
    });
    grid.replaceChildren(...cards);
    byId(`${id}-title`).textContent = title;
    for (const element of [grid, byId(`${id}-title`)]) element.classList.toggle("cut", !!chosen.condition());
  }

  function update(chart = chosen) {
    chosen = chart;
    for (const { figure, bars, keeps } of charts) {
      figure.classList.toggle("chosen", figure === chosen.figure);
      bars.forEach((bar, bin) => bar.classList.toggle("dropped", !keeps(bin)));
    }
    // One threshold's count is exact. What several keep together is counted among the samples that were drawn.
    const active = charts.filter((one) => one.condition()), drawn = chosen.drawn.length;
    let kept = Math.min(total, ...active.map(keptBy));
    if (active.length > 1) {
      const together = chosen.drawn.filter((_, at) => active.every((one) => one.keeps(one.drawn[at]))).length;
      kept = Math.min(kept, Math.round((together * total) / drawn));
    }
    const about = active.length > 1 && drawn < total ? "About " : "";
    byId("kept").textContent = `${about}${count(kept)} of ${count(total)} ${noun}s stay (${+((100 * kept) / total).toFixed(1)}%)`;
    const conditions = [...(where ? [`(${where})`] : []), ...active.map((one) => one.condition())];
    const flags = (conditions.length ? ` --where ${shellWord(conditions.join(" AND "))}` : "") + (byId("view").checked ? " --view" : "");
    document.querySelector("#result code").textContent = command + flags;

    const { column, keeps, nearestFirst } = chosen, { shown, title } = column;
    const side = (stays) => nearestFirst(shown.filter(([, bin]) => keeps(bin) === stays), stays);
    const nearest = column.ordered ? ", nearest first" : "";
    if (chosen.condition()) {
      showCards("drops", `${count(total - keptBy(chosen))} go${nearest}`, side(false));
      showCards("stays", `${count(keptBy(chosen))} stay with ${chosen.condition()}${nearest}`, side(true));
    } else if (column.ordered) {
      showCards("drops", `Lowest ${title}`, shown);
      showCards("stays", `Highest ${title}`, shown.toReversed());
    } else {
      showCards("drops", `The commonest ${title}`, shown.filter(([, bin]) => bin === 0));
      showCards("stays", "Others", nearestFirst(shown.filter(([, bin]) => bin > 0)));
    }
  }

  byId("charts").append(...charts.map((chart) => chart.figure));
  byId("view").oninput = window.onresize = () => update();
  byId("reset").onclick = () => (charts.forEach((chart) => chart.reset()), update());
  update();
}

if (byId("data")) thresholds(JSON.parse(byId("data").textContent));
