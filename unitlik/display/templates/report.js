const tooltip = document.getElementById("tooltip");

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const column = heading.cellIndex;
  const current = heading.getAttribute("aria-sort");
  const rising = current ? current === "descending" : column === 0;
  const value = (row) => Number(row.cells[column].dataset.value.replace("inf", "Infinity"));
  const name = (row) => row.cells[0].textContent;
  const rows = [...body.rows].sort((a, b) => {
    if (column === 0) return name(a).localeCompare(name(b), undefined, { numeric: true }) * (rising ? 1 : -1);
    const [x, y] = [value(a), value(b)];
    return isNaN(x) - isNaN(y) || ((x > y) - (x < y)) * (rising ? 1 : -1);
  });
  for (const other of heading.parentNode.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", rising ? "ascending" : "descending");
  body.append(...rows);
}

// Curves are thin and often cross, so the nearest one is meant, not the one on top.
function nearestCurve(svg, event) {
  svg.traces ??= [...svg.querySelectorAll("g[data-unit] > path[d]")].map((path) => ({
    unit: path.parentNode.dataset.unit,
    points: (path.getAttribute("d").match(/-?[\d.]+/g) ?? []).map(Number),
  }));
  const at = new DOMPoint(event.clientX, event.clientY).matrixTransform(svg.getScreenCTM().inverse());
  let best = { distance: 6 };
  for (const { unit, points } of svg.traces) {
    for (let i = 0; i + 3 < points.length; i += 2) {
      const [x, y, dx, dy] = [at.x - points[i], at.y - points[i + 1], points[i + 2] - points[i], points[i + 3] - points[i + 1]];
      const along = Math.min(Math.max((x * dx + y * dy) / (dx * dx + dy * dy), 0), 1);
      const distance = Math.hypot(x - along * dx, y - along * dy);
      if (distance < best.distance) best = { distance, unit };
    }
  }
  return best.unit;
}

for (const linked of document.querySelectorAll(".linked")) {
  const svg = linked.querySelector("svg");
  const box = linked.querySelector(".units");

  function mark(unit) {
    for (const each of linked.querySelectorAll(".marked")) each.classList.remove("marked");
    for (const each of unit ? linked.querySelectorAll(`[data-unit="${unit}"]`) : []) each.classList.add("marked");
    return [...linked.querySelectorAll("tr.marked")];
  }

  svg.addEventListener("pointermove", (event) => {
    const rows = mark(nearestCurve(svg, event));
    tooltip.hidden = !rows.length;
    if (!rows.length) return;
    const names = rows.slice(0, 3).map((row) => row.cells[0].textContent);
    tooltip.textContent = names.join(", ") + (rows.length > 3 ? ", and others" : "");
    tooltip.style.left = `${event.clientX + 12}px`;
    tooltip.style.top = `${event.clientY - 30}px`;
    const offset = rows[0].offsetTop - box.scrollTop;
    if (offset < 30 || offset > box.clientHeight - 40) box.scrollTop = rows[0].offsetTop - box.clientHeight / 2;
  });
  svg.addEventListener("pointerleave", () => (tooltip.hidden = true));
  svg.addEventListener("click", (event) => mark(nearestCurve(svg, event))[0]?.scrollIntoView({ block: "nearest" }));
  box.addEventListener("pointerover", (event) => mark(event.target.closest("tr")?.dataset.unit));
  for (const heading of box.querySelectorAll("thead th")) heading.addEventListener("click", () => sortBy(heading));
}
