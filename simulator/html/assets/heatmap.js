// A cell for each GPU, on a canvas. Nodes follow each other like words on a page.

const HEATMAP = { height: 640, largestCell: 26, labelledCell: 14, letterWidth: 6.8, labelHeight: 15 };

// With the largest cells that keep it within the height. Nodes have names over them where there is room.
function layOut(gpus, labelWidth, width) {
  const widest = Math.max(1, largest(gpus));
  for (let size = clamp(Math.floor(width / widest), 1, HEATMAP.largestCell); ; size--) {
    const label = size >= HEATMAP.labelledCell ? HEATMAP.labelHeight : 0,
      gap = Math.ceil(size / 2);
    const rowHeight = size + label + (size > 3 ? Math.ceil(size / 4) : 0);
    // Each node's place, as if all rows were one long line.
    const starts = [];
    let at = 0;
    for (const cells of gpus) {
      const length = Math.max(cells * size, label && labelWidth);
      if ((at % width) + length > width) at += width - (at % width);
      starts.push(at);
      at += Math.min(length + gap, width - (at % width));
    }
    const height = Math.ceil(at / width) * rowHeight;
    if (height <= HEATMAP.height || size === 1) return { size, label, rowHeight, starts, width, height };
  }
}

// `describe(node, slot, gpu)` gives a cell's text. `paint` takes gpu => { colour, glyph, ink, crossed, dimmed }.
function heatMap({ nodes, gpus }, describe) {
  const canvas = h("canvas"),
    ring = h("div", { class: "ring", hidden: "" });
  const tip = h("div", { class: "tip", role: "status" });
  const element = h("div", { class: "heatmap", tabindex: 0, role: "application" }, canvas, ring, tip);
  element.ariaLabel = "Heat map of the GPUs. Arrow keys move from one to the next.";
  let total = 0,
    layout = null,
    styleOf = null,
    chosen = null;
  const labelWidth = Math.ceil(HEATMAP.letterWidth * largest(nodes.map((name) => name.length)));
  const firsts = gpus.map((cells) => (total += cells) - cells);

  const corner = (node, slot) => [
    (layout.starts[node] % layout.width) + slot * layout.size,
    Math.floor(layout.starts[node] / layout.width) * layout.rowHeight + layout.label,
  ];

  function gpuNear(x, y) {
    const place = Math.floor(y / layout.rowHeight) * layout.width + clamp(x, 0, layout.width - 1);
    const node = Math.max(0, lastUpTo(layout.starts, place));
    return firsts[node] + clamp(Math.floor((place - layout.starts[node]) / layout.size), 0, gpus[node] - 1);
  }

  function draw() {
    if (!layout || !styleOf) return;
    const { size, width, height } = layout,
      inner = size > 3 ? size - 1 : size;
    const theme = getComputedStyle(element),
      colours = {};
    const colour = (name) => (colours[name] ??= theme.getPropertyValue(`--${name}`));
    Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
    Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
    const pen = canvas.getContext("2d"),
      crosses = new Path2D(),
      arm = Math.max(2, size / 4);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `11px ${theme.fontFamily}`;
    // Setting a colour costs more than filling a cell.
    let inUse = "";
    const use = (name) => name !== inUse && (pen.fillStyle = colour((inUse = name)));
    gpus.forEach((cells, node) => {
      const [left, y] = corner(node, 0);
      for (let slot = 0, x = left; slot < cells; slot++, x += size) {
        const style = styleOf(firsts[node] + slot, node);
        pen.globalAlpha = style.dimmed ? 0.12 : 1;
        use(style.colour);
        pen.fillRect(x, y, inner, inner);
        if (style.crossed && !style.dimmed) {
          for (const side of [-1, 1]) {
            crosses.moveTo(x + inner / 2 - arm, y + inner / 2 - side * arm);
            crosses.lineTo(x + inner / 2 + arm, y + inner / 2 + side * arm);
          }
        } else if (style.glyph && size >= 10) {
          use("text");
          pen.fillText(style.glyph, x + (inner - pen.measureText(style.glyph).width) / 2, y + inner / 2 + 4);
        }
      }
      if (layout.label) {
        pen.globalAlpha = 1;
        use("muted");
        pen.fillText(nodes[node], left, y - 4, Math.max(cells * size, labelWidth));
      }
    });
    pen.globalAlpha = 1;
    for (const [name, lineWidth] of [
      ["card", size > 3 ? 4.5 : 2.5],
      ["red", size > 3 ? 2 : 1.25],
    ]) {
      Object.assign(pen, { strokeStyle: colour(name), lineWidth, lineCap: "round" }).stroke(crosses);
    }
  }

  function choose(gpu) {
    chosen = gpu;
    ring.hidden = gpu === null;
    tip.textContent = "";
    if (gpu === null) return;
    const node = lastUpTo(firsts, gpu),
      slot = gpu - firsts[node],
      [x, y] = corner(node, slot),
      { size } = layout;
    Object.assign(ring.style, { left: `${x}px`, top: `${y}px`, width: `${size}px`, height: `${size}px` });
    tip.textContent = describe(node, slot, gpu);
    tip.style.left = `${clamp(x - 20, 0, layout.width - tip.offsetWidth)}px`;
    tip.style.top = `${y > tip.offsetHeight + 10 ? y - tip.offsetHeight - 10 : y + size + 10}px`;
  }

  function onKey(event) {
    if (!layout || event.ctrlKey || event.metaKey || event.altKey) return;
    const gpu = chosen ?? 0,
      node = lastUpTo(firsts, gpu),
      [x, y] = corner(node, gpu - firsts[node]);
    const vertically = (to) => (to < 0 || to >= layout.height ? gpu : gpuNear(x, to));
    const to = {
      ArrowLeft: gpu - 1,
      ArrowRight: gpu + 1,
      Home: 0,
      End: total - 1,
      ArrowUp: vertically(y - layout.rowHeight),
      ArrowDown: vertically(y + layout.rowHeight),
    }[event.key];
    if (event.key === "Escape") choose(null);
    if (to === undefined) return;
    event.preventDefault();
    choose(clamp(to, 0, total - 1));
    ring.scrollIntoView({ block: "nearest" });
  }

  const onPointer = (event) =>
    layout && choose(gpuNear(event.offsetX, clamp(event.offsetY, 0, layout.height - 1)));
  fill(
    element,
    {
      onpointermove: onPointer,
      onpointerdown: onPointer,
      onpointerleave: (event) => event.pointerType === "mouse" && choose(null),
      onfocus: () => layout && choose(chosen ?? 0),
      onblur: () => choose(null),
      onkeydown: onKey,
    },
    [],
  );
  onWidth(element, (width) => {
    layout = layOut(gpus, Math.min(labelWidth, width), width);
    choose(null);
    draw();
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
  element.paint = (next) => {
    styleOf = next;
    draw();
  };
  return element;
}
