// This worker answers a file with its sha256, and with the number of bytes read so far until then.
// The browser's own digest cannot stream, and does not exist over plain HTTP. FIPS 180-4 defines the hash.

const primes = [];
for (let n = 2; primes.length < 64; n++) if (primes.every((prime) => n % prime)) primes.push(n);
const fraction = (root) => (root % 1) * 2 ** 32;
const ROUNDS = Int32Array.from(primes, (prime) => fraction(Math.cbrt(prime)));
const START = Int32Array.from(primes.slice(0, 8), (prime) => fraction(Math.sqrt(prime)));
const SLICE = 2 ** 23;

const words = new Int32Array(64);
const rotate = (x, by) => (x >>> by) | (x << (32 - by));

function absorb(state, view) {
  for (let offset = 0; offset + 64 <= view.byteLength; offset += 64) {
    for (let i = 0; i < 16; i++) words[i] = view.getInt32(offset + 4 * i);
    for (let i = 16; i < 64; i++) {
      const x = words[i - 15], y = words[i - 2];
      const mixed = (rotate(x, 7) ^ rotate(x, 18) ^ (x >>> 3)) + (rotate(y, 17) ^ rotate(y, 19) ^ (y >>> 10));
      words[i] = (words[i - 16] + words[i - 7] + mixed) | 0;
    }
    let a = state[0], b = state[1], c = state[2], d = state[3], e = state[4], f = state[5], g = state[6], h = state[7];
    for (let i = 0; i < 64; i++) {
      const first = (h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) + (g ^ (e & (f ^ g))) + ROUNDS[i] + words[i]) | 0;
      const second = ((rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) | (c & (a | b)))) | 0;
      h = g; g = f; f = e; e = (d + first) | 0;
      d = c; c = b; b = a; a = (first + second) | 0;
    }
    state[0] += a; state[1] += b; state[2] += c; state[3] += d;
    state[4] += e; state[5] += f; state[6] += g; state[7] += h;
  }
}

async function sha256(file) {
  const state = START.slice();
  const read = (start, end) => file.slice(start, end).arrayBuffer();
  const whole = file.size - (file.size % 64);
  for (let start = 0; start < whole; start += SLICE) {
    absorb(state, new DataView(await read(start, Math.min(start + SLICE, whole))));
    postMessage({ read: Math.min(start + SLICE, whole) });
  }
  const end = new Uint8Array(file.size % 64 < 56 ? 64 : 128);
  end.set([...new Uint8Array(await read(whole, file.size)), 0x80]);
  const view = new DataView(end.buffer);
  view.setBigUint64(end.length - 8, 8n * BigInt(file.size));
  absorb(state, view);
  return Array.from(state, (word) => (word >>> 0).toString(16).padStart(8, "0")).join("");
}

onmessage = ({ data: file }) =>
  sha256(file).then(
    (digest) => postMessage({ read: file.size, digest }),
    (error) => postMessage({ error: error.message }),
  );
