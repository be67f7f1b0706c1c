const data = JSON.parse(document.getElementById("data").textContent);
const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const byId = (id) => document.getElementById(id);
const collator = new Intl.Collator("en", { numeric: true });

// Strings among the children become text, and never markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

const tableRow = (texts, tag = "td") => element("tr", {}, ...texts.map((text) => element(tag, {}, text)));

// Saves the columns that are shown of the rows that the filter lets through, with unrounded numbers.
function saveTable(table, name) {
  const shown = [...table.rows[0].cells].map((cell) => getComputedStyle(cell).display !== "none");
  const text = (cell) => {
    const own = cell.dataset.title ?? cell.querySelector("select")?.selectedOptions[0].text ?? cell.textContent;
    if ("order" in cell.dataset && Number.isFinite(Number(own))) return cell.dataset.order;
    const isFormula = /^[=+\-@\t\r]/.test(own) && !Number.isFinite(Number(own));
    return `"${isFormula ? "'" : ""}${own.replaceAll('"', '""')}"`;
  };
  const lines = [...table.rows]
    .filter((row) => !row.hidden)
    .map((row) => [...row.cells].filter((_, place) => shown[place] ?? true).map(text).join(","));
  const href = URL.createObjectURL(new Blob(["\ufeff", lines.join("\r\n"), "\r\n"], { type: "text/csv" }));
  element("a", { href, download: `${name}.csv` }).click();
}
