// Only a page of rows is ever in the document, and cells are set as text, never as markup.
const PAGE = 200;
const byId = (id) => document.getElementById(id);
const tables = JSON.parse(byId("data").textContent);
let columns, matches, shown;

function addRow(tag, text) {
  const row = byId("rows").insertRow();
  for (const column of columns) {
    const cell = row.appendChild(document.createElement(tag));
    cell.textContent = text(column);
    if (column.figure) cell.className = "figure";
  }
}

function showMore() {
  const page = matches.slice(shown, shown + PAGE);
  for (const row of page) addRow("td", (column) => column.values[column.codes[row]]);
  shown += page.length;
  byId("count").textContent = `${matches.length} of ${columns[0].codes.length} rows`;
  byId("more").hidden = shown === matches.length;
}

function filter() {
  columns = tables[byId("table").value];
  matches = columns[0].codes.map((_, row) => row);
  const labels = columns.filter((column) => !column.figure);
  for (const word of byId("filter").value.toLowerCase().split(/\s+/).filter(Boolean)) {
    const hits = labels.map(({ values }) => values.map((each) => each.toLowerCase().includes(word)));
    matches = matches.filter((row) => labels.some(({ codes }, i) => hits[i][codes[row]]));
  }
  shown = 0;
  byId("rows").replaceChildren();
  addRow("th", (column) => column.name);
  showMore();
}

byId("table").addEventListener("change", filter);
byId("filter").addEventListener("input", filter);
byId("more").addEventListener("click", showMore);
filter();
