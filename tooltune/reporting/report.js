const form = document.getElementById("filters");
const rows = [...document.querySelectorAll("#failures tbody tr")];
const menus = [...form.querySelectorAll("select")];

for (const menu of menus) {
  menu.add(new Option("all", ""));
  for (const value of new Set(rows.map((row) => row.dataset[menu.name]))) menu.add(new Option(value, value));
}

function filter() {
  const text = form.elements.text.value.toLowerCase();
  for (const row of rows) {
    const chosen = menus.every((menu) => !menu.value || row.dataset[menu.name] === menu.value);
    row.hidden = !chosen || !row.textContent.toLowerCase().includes(text);
  }
  document.getElementById("count").value = `${rows.filter((row) => !row.hidden).length} of ${rows.length} shown`;
}

form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
filter();
