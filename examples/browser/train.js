const PIXELS = 64, CLASSES = 10, HELD_OUT = 360;
const EPOCHS = 8, LR = 0.01, STEPS_PER_POINT = 15;
const CHART = { width: 600, height: 250, mostLoss: 2.5 };
const [curve, status, again] = ["curve", "status", "again"].map((id) => document.getElementById(id));

async function download(name) {
  const response = await fetch(name);
  if (!response.ok) throw new Error(`cannot load ${name}: ${response.status}`);
  return new Uint8Array(await response.arrayBuffer());
}

function check(code) {
  if (code) throw new Error(`the library gave the error ${code}: see digits.h`);
}

function batches(items, size) {
  const count = Math.ceil(items.length / size);
  return Array.from({ length: count }, (_, n) => items.slice(n * size, (n + 1) * size));
}

// A record is an image's pixels, from 0 to 16, and then its label.
function fill(library, records) {
  const { buffer } = library.memory;
  const pixels = new Float32Array(buffer, library.pixels_address(), records.length * PIXELS);
  const labels = new BigInt64Array(buffer, library.labels_address(), records.length);
  records.forEach((record, row) => {
    for (let i = 0; i < PIXELS; i++) pixels[row * PIXELS + i] = record[i] / 16;
    labels[row] = BigInt(record[PIXELS]);
  });
}

function countRight(library, records) {
  let right = 0;
  for (const batch of batches(records, library.batch_size())) {
    fill(library, batch);
    check(library.predict(batch.length));
    const logits = new Float32Array(library.memory.buffer, library.logits_address());
    batch.forEach((record, row) => {
      const scores = logits.subarray(row * CLASSES, (row + 1) * CLASSES);
      right += scores.indexOf(Math.max(...scores)) === record[PIXELS];
    });
  }
  return right;
}

async function train() {
  const files = ["digits.wasm", "digits.state", "images.bin"];
  const [code, state, images] = await Promise.all(files.map(download));
  const library = new WebAssembly.Instance(new WebAssembly.Module(code)).exports;
  new Uint8Array(library.memory.buffer, library.file_address(), library.file_bytes()).set(state);
  check(library.load());

  const records = batches(images, PIXELS + 1);
  const epoch = batches(records.slice(HELD_OUT), library.batch_size());
  const steps = Array(EPOCHS).fill(epoch).flat(), points = [];
  let done = 0;
  for (const group of batches(steps, STEPS_PER_POINT)) {
    let loss = 0;
    for (const batch of group) {
      fill(library, batch);
      check(library.set_lr(LR * (1 - done++ / steps.length)));
      check(library.train(batch.length));
      loss += library.last_loss() / group.length;
    }
    const [x, y] = [done / steps.length, 1 - loss / CHART.mostLoss];
    points.push(`${(x * CHART.width).toFixed(1)},${(y * CHART.height).toFixed(1)}`);
    curve.setAttribute("points", points.join(" "));
    status.textContent = `Step ${done} of ${steps.length}: loss ${loss.toFixed(3)}`;
    await new Promise((resolve) => setTimeout(resolve)); // lets the page draw
  }
  const right = countRight(library, records.slice(0, HELD_OUT));
  status.textContent = `It reads ${right} of ${HELD_OUT} held-out digits right.`;
}

async function start() {
  again.disabled = true;
  await train().catch((error) => (status.textContent = String(error)));
  again.disabled = false;
}

again.addEventListener("click", start);
start();
