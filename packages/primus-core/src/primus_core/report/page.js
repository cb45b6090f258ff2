for (const box of document.querySelectorAll("input[data-run]")) {
  box.onchange = () => {
    for (const line of document.querySelectorAll(`g[data-run="${box.dataset.run}"]`)) {
      line.style.display = box.checked ? "" : "none";
    }
  };
}

// Each run's value at the step under the pointer.
for (const figure of document.querySelectorAll("figure")) {
  const svg = figure.querySelector("svg");
  const output = figure.querySelector("output");
  const lines = [...svg.querySelectorAll("g")]
    .filter((line) => line.dataset.points)
    .map((line) => ({ style: line.style, points: JSON.parse(line.dataset.points) }));
  svg.onpointerleave = () => output.replaceChildren();
  svg.onpointermove = (event) => {
    const x = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse()).x;
    const nearest = (points) => points.reduce((a, b) => (Math.abs(b[0] - x) < Math.abs(a[0] - x) ? b : a));
    const shown = lines.filter((line) => line.style.display !== "none");
    if (!shown.length) return;
    const [at, step] = nearest(shown.map((line) => nearest(line.points)));
    output.replaceChildren(figure.dataset.axis === "step" ? `step ${step}` : `${step.toLocaleString()} tokens`);
    for (const line of shown) {
      const [place, , value] = nearest(line.points);
      if (Math.abs(place - at) > 1) continue;
      const span = output.appendChild(document.createElement("span"));
      span.style.color = line.style.color;
      span.textContent = value;
    }
  };
}
