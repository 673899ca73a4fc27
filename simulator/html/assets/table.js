// Tables. A column is { title, value(row), show(row), number, wrap }. It sorts by `value`, and
// `wrap` has the classes of text that may take several lines.

const PAGE_ROWS = 10;
const byText = new Intl.Collator("en", { numeric: true }).compare;

function cell(column, row) {
  const content = column.show?.(row) ?? (column.number ? count(column.value(row)) : column.value(row));
  return h("td", { class: column.number ? "number" : column.wrap }, content);
}

const headCell = (column, content) =>
  h("th", { scope: "col", class: column.number ? "number" : null }, content);
const tableRow = (cols, row) =>
  h(
    "tr",
    {},
    cols.map((column) => cell(column, row)),
  );
const scroller = (label, heads, body) =>
  h(
    "div",
    { class: "scroller" },
    h("table", { "aria-label": label }, h("thead", {}, h("tr", {}, heads)), body),
  );

function plainTable(label, cols, rows) {
  const heads = cols.map((column) => headCell(column, column.title));
  return scroller(
    label,
    heads,
    h(
      "tbody",
      {},
      rows.map((row) => tableRow(cols, row)),
    ),
  );
}

// Sortable and searchable. Only one page of rows is ever in the document.
function pagedTable({ noun, cols, rows, sortBy, descending = false, text }) {
  let sorted = cols.find((column) => column.title === sortBy),
    page = 0,
    matching = [],
    current = null;
  const body = h("tbody"),
    status = h("span", { class: "note", role: "status" });
  const search = h("input", { type: "search", oninput: () => arrange() });
  const lastPage = () => Math.max(0, Math.ceil(matching.length / PAGE_ROWS) - 1);
  const turn = (by) => {
    page = clamp(page + by, 0, lastPage());
    draw();
  };
  const back = h("button", { class: "button", onclick: () => turn(-1) }, "Previous");
  const next = h("button", { class: "button", onclick: () => turn(1) }, "Next");
  const sortOn = (column) => {
    descending = column === sorted ? !descending : Boolean(column.number);
    sorted = column;
    arrange();
  };
  const heads = cols.map((column) =>
    headCell(column, h("button", { onclick: () => sortOn(column) }, column.title)),
  );

  function arrange() {
    const wanted = search.value.trim().toLowerCase(),
      { value, number } = sorted;
    // Not by subtraction, as two may be infinite.
    const compare = number ? (a, b) => (a > b) - (a < b) : byText;
    matching = rows.filter((row) => text(row).toLowerCase().includes(wanted));
    matching.sort((a, b) => (descending ? -1 : 1) * compare(value(a), value(b)));
    heads.forEach(
      (head, n) => (head.ariaSort = cols[n] !== sorted ? null : descending ? "descending" : "ascending"),
    );
    page = 0;
    draw();
  }

  const onPage = () => matching.slice(page * PAGE_ROWS, (page + 1) * PAGE_ROWS);
  const mark = () =>
    onPage().forEach((row, n) => (body.rows[n].ariaCurrent = row === current ? "true" : null));

  function draw() {
    const first = page * PAGE_ROWS,
      shown = onPage();
    body.replaceChildren(...shown.map((row) => tableRow(cols, row)));
    mark();
    status.textContent = shown.length
      ? `${count(first + 1)} to ${count(first + shown.length)} of ${count(matching.length)}`
      : `No ${noun} match`;
    // Not `disabled`, which would drop the keyboard's focus.
    back.ariaDisabled = String(page === 0);
    next.ariaDisabled = String(page === lastPage());
  }

  arrange();
  const controls = h(
    "div",
    { class: "controls", hidden: rows.length > PAGE_ROWS ? null : "" },
    h("label", {}, `Find ${noun} `, search),
    h("div", { class: "pager" }, status, back, next),
  );
  const element = h("div", {}, controls, scroller(noun, heads, body));
  element.mark = (row) => {
    current = row;
    mark();
  };
  return element;
}
