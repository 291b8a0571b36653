// The page is complete without this. It adds readings under the pointer, and picking jobs.
const tip = document.getElementById("tip");
const hiddenJobs = new Set();
const MOST_READINGS = 12;

function tipRow(label, value, colour) {
  const row = document.createElement("div");
  const name = document.createElement(colour === undefined ? "b" : "span");
  name.className = `c${colour}`;
  name.textContent = label;
  row.append(name, value);
  return row;
}

function nearest(line, x) {
  const distances = line.xs.map((other) => Math.abs(other - x));
  const index = distances.indexOf(Math.min(...distances));
  return { line, x: line.xs[index], step: line.steps[index], value: line.values[index] };
}

function showReadings(event, svg, chart) {
  const box = svg.getBoundingClientRect();
  const x = ((event.clientX - box.left) / box.width) * svg.viewBox.baseVal.width;
  const readings = chart.lines
    .filter((line) => !hiddenJobs.has(line.job))
    .map((line) => nearest(line, x))
    .sort((a, b) => Math.abs(a.x - x) - Math.abs(b.x - x));
  if (!readings.length) return;
  const { step, x: cursor } = readings[0];
  const rows = readings
    .sort((a, b) => a.value - b.value)
    .slice(0, MOST_READINGS)
    .map(({ line, step: own, value }) =>
      tipRow(own === step ? line.label : `${line.label} (${chart.across} ${own})`, String(value), line.colour));
  tip.replaceChildren(tipRow(`${chart.across} ${step}`, ""), ...rows);
  tip.hidden = false;
  const fitsRight = event.clientX + 32 + tip.offsetWidth < innerWidth;
  tip.style.left = `${Math.max(0, event.clientX + (fitsRight ? 16 : -16 - tip.offsetWidth))}px`;
  tip.style.top = `${Math.min(event.clientY + 12, innerHeight - tip.offsetHeight - 8)}px`;
  svg.querySelector(".cursor").setAttribute("d", `M${cursor} ${chart.top}V${chart.bottom}`);
}

for (const figure of document.querySelectorAll("figure")) {
  const chart = JSON.parse(figure.dataset.readings);
  for (const svg of figure.querySelectorAll("svg")) {
    svg.addEventListener("pointermove", (event) => showReadings(event, svg, chart));
    svg.addEventListener("pointerleave", () => {
      tip.hidden = true;
      svg.querySelector(".cursor").removeAttribute("d");
    });
  }
}

const curves = document.querySelectorAll("g[data-job]");
function restyle(pointedJob) {
  const picking = pointedJob !== undefined && !hiddenJobs.has(pointedJob);
  for (const curve of curves) {
    const job = Number(curve.dataset.job);
    curve.classList.toggle("off", hiddenJobs.has(job));
    curve.classList.toggle("faint", picking && job !== pointedJob);
  }
}
for (const row of document.querySelectorAll("tr[data-job]")) {
  const job = Number(row.dataset.job);
  row.addEventListener("pointerenter", () => restyle(job));
  row.addEventListener("pointerleave", () => restyle());
  row.addEventListener("change", (event) => {
    if (event.target.checked) hiddenJobs.delete(job);
    else hiddenJobs.add(job);
    restyle();
  });
}
