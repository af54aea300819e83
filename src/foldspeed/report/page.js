// The page of one job. It draws on plain canvases, so that it needs neither a library nor WebGL.
"use strict";
const $ = (id) => document.getElementById(id);
const { chains, models } = JSON.parse($("data").textContent);
const residues = chains.flatMap(({ id, sequence }, chain) => [...sequence].map((x, i) => ({ chain, name: `${id}: ${x}${i + 1}` })));
const borders = residues.flatMap((x, i) => (i && x.chain !== residues[i - 1].chain ? [i / residues.length] : []));
const BANDS = [[90, [0, 83, 214], "above 90"], [70, [101, 203, 243], "70 to 90"], [50, [255, 219, 19], "50 to 70"], [-1, [255, 125, 69], "below 50"]];
const CHAINS = [[0, 114, 178], [230, 159, 0], [0, 158, 115], [204, 121, 167], [86, 180, 233], [213, 94, 0], [120, 120, 120]];
const COLUMNS = { rank: "Rank", model: "Model", score: "Score", plddt: "pLDDT", ptm: "pTM", iptm: "ipTM", ipsae: "ipSAE", recycles: "Recycles" };
const band = (plddt) => BANDS.find(([least]) => plddt > least)[1];
const rgb = (colour, light = 1, haze = 0) => `rgb(${colour.map((x) => x * light * (1 - haze) + 255 * haze)})`;
let model, errors, pieces, radius, zoom = 1, turn = [[1, 0, 0], [0, 1, 0], [0, 0, 1]];

function brush(id) {
  const canvas = $(id), scale = window.devicePixelRatio || 1;
  canvas.width = canvas.clientWidth * scale;
  canvas.height = canvas.clientHeight * scale;
  return [canvas.getContext("2d"), canvas.width, canvas.height];
}

function line(pen, from, to, colour, width) {
  Object.assign(pen, { strokeStyle: colour, lineWidth: width });
  pen.beginPath();
  pen.moveTo(from[0], from[1]);
  pen.lineTo(to[0], to[1]);
  pen.stroke();
}

// A Catmull-Rom spline through the Cα atoms, as short straight pieces about their centre.
function trace() {
  const known = model.points.filter(Boolean), steps = known.length > 2000 ? 2 : 6;
  const centre = [0, 1, 2].map((k) => known.reduce((sum, x) => sum + x[k], 0) / known.length);
  const points = model.points.map((x) => x && x.map((value, k) => value - centre[k]));
  radius = points.reduce((most, x) => Math.max(most, x ? Math.hypot(...x) : 0), 5);
  pieces = points.flatMap((here, i) => {
    if (!here) return [];
    const near = (j) => (residues[j]?.chain === residues[i].chain && points[j]) || null;
    const next = near(i + 1) || here, before = near(i - 1) || here, after = (near(i + 1) && near(i + 2)) || next;
    const at = (t) => here.map((b, k) => {
      const a = before[k], c = next[k], d = after[k];
      return b + 0.5 * t * (c - a + t * (2 * a - 5 * b + 4 * c - d + t * (3 * (b - c) + d - a)));
    });
    return Array.from({ length: steps }, (_, s) => ({
      ends: [at(s / steps), at((s + 1) / steps)],
      residue: i + (next !== here && 2 * s >= steps),
    }));
  });
}

function drawView() {
  const [pen, width, height] = brush("view"), scale = (0.47 * width * zoom) / radius, byChain = $("colour").value === "chain";
  const place = (x) => {
    const [a, b, c] = turn.map((row) => row[0] * x[0] + row[1] * x[1] + row[2] * x[2]);
    return [width / 2 + a * scale, height / 2 - b * scale, c];
  };
  const placed = pieces.map(({ ends, residue }) => [...ends.map(place), residue]).sort((a, b) => a[0][2] + a[1][2] - b[0][2] - b[1][2]);
  const thickness = Math.max(2, Math.min(1.1 * scale, width / 45));
  for (const [from, to, i] of placed) {
    const colour = byChain ? CHAINS[residues[i].chain % CHAINS.length] : band(model.plddt[i]), haze = 0.25 * (1 - from[2] / radius);
    pen.lineCap = "butt";
    line(pen, from, to, rgb(colour, 0.45, haze), thickness * 1.3);
    pen.lineCap = "round";
    line(pen, from, to, rgb(colour, 1, haze), thickness);
  }
  const keys = byChain ? chains.slice(0, CHAINS.length).map((x, i) => [0, CHAINS[i], x.id]) : BANDS;
  $("legend").replaceChildren(...keys.map(([, colour, text]) => {
    const key = Object.assign(document.createElement("span"), { textContent: text });
    key.style.borderColor = rgb(colour);
    return key;
  }));
}

function drawPlddt() {
  const [pen, width, height] = brush("plddt"), step = width / residues.length;
  model.plddt.forEach((value, i) => {
    pen.fillStyle = rgb(band(value));
    pen.fillRect(i * step, height * (1 - value / 100), step + 0.7, height);
  });
  for (const x of borders) line(pen, [x * width, 0], [x * width, height], "black", 1);
}

function drawErrors() {
  $("errors").hidden = !errors;
  if (!errors) return;
  const size = Math.sqrt(errors.length), image = new ImageData(size, size), [pen, width, height] = brush("pae");
  errors.forEach((x, i) => image.data.set([x * 0.97, 68 + x * 0.72, 27 + x * 0.86, 255], 4 * i));
  const small = Object.assign(document.createElement("canvas"), { width: size, height: size });
  small.getContext("2d").putImageData(image, 0, 0);
  pen.imageSmoothingEnabled = false;
  pen.drawImage(small, 0, 0, width, height);
  for (const x of borders) {
    line(pen, [x * width, 0], [x * width, height], "black", 1);
    line(pen, [0, x * height], [width, x * height], "black", 1);
  }
}

function show(chosen) {
  model = chosen;
  errors = model.pae && Uint8Array.from(atob(model.pae), (x) => x.charCodeAt(0));
  [...document.querySelector("tbody").rows].forEach((row, i) => row.setAttribute("aria-selected", models[i] === model));
  trace();
  [drawView, drawPlddt, drawErrors].forEach((draw) => draw());
  document.body.dataset.drawn = pieces.length;
}

function rotate(first, second, angle) {
  const [a, b] = [turn[first], turn[second]], cos = Math.cos(angle), sin = Math.sin(angle);
  turn[first] = a.map((x, k) => cos * x + sin * b[k]);
  turn[second] = b.map((x, k) => cos * x - sin * a[k]);
}

const under = (offset, length, count) => Math.max(0, Math.min(count - 1, Math.floor((offset / length) * count)));
$("view").onpointermove = (event) => {
  if (!event.buttons) return;
  rotate(0, 2, event.movementX / 120);
  rotate(1, 2, -event.movementY / 120);
  drawView();
};
$("view").onwheel = (event) => {
  event.preventDefault();
  zoom = Math.max(0.3, Math.min(20, zoom * Math.exp(-event.deltaY / 600)));
  drawView();
};
$("plddt").onpointermove = ({ offsetX, target }) => {
  const i = under(offsetX, target.clientWidth, residues.length);
  $("residue").textContent = `${residues[i].name}, pLDDT ${model.plddt[i]}`;
};
$("pae").onpointermove = ({ offsetX, offsetY, target }) => {
  const size = Math.sqrt(errors.length), [i, j] = [offsetY, offsetX].map((x) => under(x, target.clientWidth, size));
  const name = (k) => residues[k * Math.ceil(residues.length / size)].name;
  $("pair").textContent = `Aligned on ${name(i)}, ${name(j)} is expected to be ${errors[i * size + j] / 8} Å off.`;
};
$("colour").onchange = drawView;
window.onresize = () => show(model);

const keys = Object.keys(COLUMNS).filter((key) => models[0].row[key] !== null), heading = document.querySelector("thead").insertRow();
for (const key of keys) heading.append(Object.assign(document.createElement("th"), { textContent: COLUMNS[key] }));
for (const each of models) {
  const row = Object.assign(document.querySelector("tbody").insertRow(), { tabIndex: 0, onfocus: () => show(each) });
  for (const key of keys) row.insertCell().textContent = each.row[key];
}
show(models[0]);
