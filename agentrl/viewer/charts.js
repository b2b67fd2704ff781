// Reads out a chart's true values. A long line is drawn as means, so its points are fetched when they are first needed.

const CHART = ".chart > svg[data-x]";
const readers = new WeakMap();

// The function from a step or a value to its coordinate.
function scale(ends) {
  const [low, high, from, to] = ends.split(" ").map(Number);
  return (value) => from + ((value - low) / (high - low)) * (to - from);
}

const least = (items, cost) => items.reduce((best, item) => (cost(item) < cost(best) ? item : best));

class ChartReader {
  static of(svg) {
    if (!readers.has(svg)) readers.set(svg, new ChartReader(svg).load());
    return readers.get(svg);
  }

  constructor(svg) {
    this.svg = svg;
    this.x = scale(svg.dataset.x);
    this.y = scale(svg.dataset.y);
    this.readout = svg.parentNode.querySelector(".readout");
  }

  async load() {
    const read = async (line) => {
      const points = await (await fetch(line.dataset.points)).json();
      return points.map(([step, value, stepText, text]) => ({ line, step, value, stepText, text }));
    };
    const lines = await Promise.all(all("[data-points]", this.svg).map(read));
    const last = Number(this.svg.dataset.x.split(" ")[1]); // a live run may have gone past the drawing
    this.points = lines.flat().filter(({ step }) => step <= last);
    return this;
  }

  // Of the points in the pointer's column, the nearest. Where a pixel holds many steps, that finds a spike.
  pointAt({ clientX, clientY }) {
    const matrix = this.svg.getScreenCTM();
    const across = (point) => Math.abs(this.x(point.step) * matrix.a + matrix.e - clientX);
    const up = (point) => Math.abs(this.y(point.value) * matrix.d + matrix.f - clientY);
    const column = Math.max(across(least(this.points, across)), 0.5);
    this.show(least(this.points.filter((point) => across(point) <= column), (point) => up(point) + across(point)));
  }

  press(key) {
    const along = this.points.filter(({ line }) => line === this.point.line);
    const index = moved(key, along.indexOf(this.point), along, Math.ceil(along.length / 100));
    const lines = [...new Set(this.points.map(({ line }) => line))];
    const turn = { ArrowUp: lines.length - 1, ArrowDown: 1 }[key];
    if (index !== undefined) {
      this.show(along[index]);
    } else if (turn) {
      const next = lines[(lines.indexOf(this.point.line) + turn) % lines.length];
      this.show(least(this.points.filter(({ line }) => line === next), ({ step }) => Math.abs(step - this.point.step)));
    } else if (key === "Enter") {
      this.open();
    }
  }

  show(point) {
    this.point = point;
    const cursor = this.svg.querySelector(".cursor");
    cursor.setAttribute("visibility", "visible");
    cursor.setAttribute("transform", `translate(${this.x(point.step)})`);
    cursor.lastChild.setAttribute("cy", this.y(point.value));
    cursor.lastChild.setAttribute("fill", point.line.getAttribute("fill"));
    const links = this.points.filter(({ step }) => step === point.step).map((each) => {
      const link = document.createElement("a");
      link.href = this.address(each);
      link.textContent = `${each.line.dataset.label} ${each.text}`.trim();
      link.tabIndex = -1;
      link.style.borderColor = each.line.getAttribute("fill");
      link.classList.toggle("chosen", each === point);
      return link;
    });
    this.readout.replaceChildren(`step ${point.stepText} `, ...links);
    this.readout.classList.toggle("left", this.x(point.step) > 220);
  }

  hide() {
    this.svg.querySelector(".cursor").setAttribute("visibility", "hidden");
    this.readout.replaceChildren();
  }

  address = (point) => withParameter(point.line.dataset.episodes, "step", point.step);

  open() {
    location.href = this.address(this.point);
  }
}

function onChart(type, handle) {
  const listener = async (event) => {
    const svg = event.target.closest?.(CHART);
    if (svg) handle(await ChartReader.of(svg), event);
  };
  document.addEventListener(type, listener, true);
}

// A finger cannot point without pressing, so a tap only shows the values, and they are the links.
let byMouse = true;
addEventListener("pointerdown", ({ pointerType }) => (byMouse = pointerType === "mouse"), true);
onChart("pointermove", (chart, event) => chart.pointAt(event));
onChart("click", (chart, event) => {
  chart.pointAt(event);
  if (byMouse) chart.open();
});
onChart("pointerleave", (chart, { target, pointerType }) => target === chart.svg && pointerType === "mouse" && chart.hide());
onChart("focus", (chart) => chart.show(chart.point ?? chart.points.findLast(({ line }) => line === chart.points[0].line)));
onChart("blur", (chart, { relatedTarget }) => chart.readout.contains(relatedTarget) || chart.hide());
onChart("keydown", (chart, { key }) => chart.press(key));
document.addEventListener("keydown", (event) => {
  if (event.target.matches(CHART) && /^(Arrow|Page|Home|End)/.test(event.key) && !event.altKey) event.preventDefault();
});
