// Draws each `data-figure` with plotly.js, which is fetched only for a page that has one.

const darkMode = matchMedia("(prefers-color-scheme: dark)");
const drawn = new Map(); // by id: the element, and a signature of what it shows
let library = null;

// As it loads, plotly.js adds a style sheet for maps, which the security policy would refuse with
// an error. No page has a map, so it is left out.
function loadLibrary() {
  const head = document.head;
  head.appendChild = (node) => {
    if (node.localName !== "style" || !node.textContent) head.append(node);
    return node;
  };
  return new Promise((resolve, reject) => {
    const src = `${document.documentElement.dataset.root}static/plotly.js`;
    const script = document.createElement("script");
    head.append(Object.assign(script, { src, onload: resolve, onerror: reject }));
  }).finally(() => delete head.appendChild);
}

// Parses a figure, replacing each "var(--name)" with that colour of the current theme.
function applyTheme(json) {
  const style = getComputedStyle(document.documentElement);
  return JSON.parse(json, (_, value) => {
    const name = typeof value === "string" && /^var\((--[\w-]+)\)$/.exec(value)?.[1];
    return name ? style.getPropertyValue(name).trim() : value;
  });
}

const AXIS = {
  automargin: true,
  exponentformat: "none", // or 4,300 is "4.3k" and 0.00002 is "20μ"
  separatethousands: true,
  fixedrange: true, // so that a finger scrolls the page
  gridcolor: "var(--line)",
  linecolor: "var(--line)",
  zeroline: false,
};
const TEMPLATE = JSON.stringify({
  layout: {
    font: { family: "system-ui, sans-serif", size: 12, color: "var(--muted)" },
    paper_bgcolor: "rgba(0,0,0,0)",
    plot_bgcolor: "rgba(0,0,0,0)",
    colorway: ["var(--accent)"],
    margin: { l: 8, r: 8, t: 8, b: 8 },
    hoverlabel: { bgcolor: "var(--card)", bordercolor: "var(--line)", font: { color: "var(--text)" } },
    legend: { orientation: "h", x: 0, y: 1.02, yanchor: "bottom" },
    xaxis: AXIS,
    yaxis: AXIS,
  },
});

// Puts the drawn charts in place of the blank elements that a page update brings, so that
// nothing flickers and only a figure that has changed is drawn again.
function reuseDrawnCharts() {
  for (const [id, { chart }] of drawn) {
    if (chart.isConnected) continue;
    const blank = document.getElementById(id);
    if (blank?.dataset.figure) {
      chart.dataset.figure = blank.dataset.figure;
      chart.setAttribute("aria-label", blank.getAttribute("aria-label"));
      blank.replaceWith(chart);
    } else {
      drawn.delete(id);
      Plotly.purge(chart);
    }
  }
}

async function draw() {
  const charts = document.querySelectorAll("[data-figure]");
  if (!charts.length) return;
  try {
    await (library ??= loadLibrary());
  } catch {
    library = null; // to be tried again at the next update
    for (const chart of charts) chart.textContent = "The chart cannot be drawn: plotly.js did not load.";
    return;
  }
  for (const chart of charts) {
    const signature = `${darkMode.matches} ${chart.dataset.figure}`;
    if (!chart.isConnected || drawn.get(chart.id)?.signature === signature) continue;
    if (!drawn.has(chart.id)) chart.textContent = "";
    drawn.set(chart.id, { chart, signature });
    const { data, layout } = applyTheme(chart.dataset.figure);
    const config = { displayModeBar: false, responsive: true };
    await Plotly.react(chart, data, { template: applyTheme(TEMPLATE), ...layout }, config);
    await new Promise((resolve) => setTimeout(resolve)); // so that the page stays responsive
  }
}

document.addEventListener("preflight:updated", () => {
  reuseDrawnCharts();
  draw();
});
darkMode.addEventListener("change", draw);
draw();
