// JSON text that never changes a value: what it cannot hold exactly, it refuses.

import { InvalidValue } from "./errors.ts";

const { isRawJSON } = JSON as JSON & { isRawJSON: (value: unknown) => boolean };

/** The crate's limit. Checking it here also keeps the recursion from overflowing the stack. */
const MAX_DEPTH = 512;
/** In a tool's values, an object with this key and `value` stands for a value that JSON lacks. */
const TAG = "$js";

interface TaggedType {
  isInstance(value: unknown): boolean;
  pack(value: never): unknown;
  unpack(packed: never): unknown;
}

const hasPrototypeOf = (type: { prototype: unknown }) => (value: unknown) =>
  typeof value === "object" && value !== null && Object.getPrototypeOf(value) === type.prototype;

const TAGGED_TYPES = new Map<string, TaggedType>(
  Object.entries({
    undefined: { isInstance: (it) => it === undefined, pack: () => null, unpack: () => undefined },
    number: { isInstance: (it) => typeof it === "number", pack: String, unpack: Number },
    bigint: { isInstance: (it) => typeof it === "bigint", pack: String, unpack: BigInt },
    Date: {
      isInstance: hasPrototypeOf(Date),
      pack: (date: Date) => date.toJSON(),
      unpack: (text: string | null) => new Date(text ?? NaN),
    },
    URL: { isInstance: hasPrototypeOf(URL), pack: String, unpack: (text: string) => new URL(text) },
    Map: {
      isInstance: hasPrototypeOf(Map),
      pack: (map: Map<unknown, unknown>) => [...map],
      unpack: (entries: [unknown, unknown][]) => new Map(entries),
    },
    Set: {
      isInstance: hasPrototypeOf(Set),
      pack: (set: Set<unknown>) => [...set],
      unpack: (members: unknown[]) => new Set(members),
    },
    Uint8Array: {
      isInstance: hasPrototypeOf(Uint8Array),
      pack: (bytes: Uint8Array) => bytes.toBase64(),
      unpack: (text: string) => Uint8Array.fromBase64(text),
    },
    Buffer: {
      isInstance: hasPrototypeOf(Buffer),
      pack: (bytes: Buffer) => bytes.toString("base64"),
      unpack: (text: string) => Buffer.from(text, "base64"),
    },
    // An object that has the tag's key itself.
    Object: {
      isInstance: isPlainObject,
      pack: (object: object) => Object.entries(object).filter(([, value]) => value !== undefined),
      unpack: Object.fromEntries,
    },
  } satisfies Record<string, TaggedType>),
);

export function isPlainObject(value: unknown): value is Record<string, unknown> {
  if (typeof value !== "object" || value === null) return false;
  const prototype = Object.getPrototypeOf(value);
  // This identifies the Object.prototype of any realm.
  return prototype === null || Object.hasOwn(prototype, "isPrototypeOf");
}

function hasSymbolKey(object: object): boolean {
  const isEnumerable = (key: symbol) => Object.prototype.propertyIsEnumerable.call(object, key);
  return Object.getOwnPropertySymbols(object).some(isEnumerable);
}

function hasOnlyElements(array: unknown[]): boolean {
  // Indexes come first, so a named property would be the last key.
  const keys = Object.keys(array);
  return keys.length === array.length && (keys.at(-1) ?? "-1") === String(array.length - 1);
}

class Encoder {
  readonly #subject: string;
  readonly #allowsTags: boolean;
  readonly #ancestors: unknown[] = [];
  readonly #path: (string | number)[] = [];

  constructor(subject: string, allowsTags: boolean) {
    this.#subject = subject;
    this.#allowsTags = allowsTags;
  }

  encode(value: unknown): string {
    if (value === null || typeof value === "string" || typeof value === "boolean") {
      return JSON.stringify(value);
    }
    if (typeof value === "number" && Number.isFinite(value)) {
      if (Object.is(value, -0)) return "-0.0";
      // Digits alone would be read back as a bigint.
      return Math.abs(value) > Number.MAX_SAFE_INTEGER ? value.toExponential() : String(value);
    }
    if (typeof value === "bigint" && !Number.isSafeInteger(Number(value))) return String(value);

    if (this.#ancestors.includes(value)) throw this.#buildError("is a circular reference");
    if (this.#ancestors.push(value) > MAX_DEPTH) {
      throw new InvalidValue("too_deep", `${this.#subject} is nested over ${MAX_DEPTH} levels`);
    }
    const text = this.#encodeComposite(value);
    this.#ancestors.pop();
    return text;
  }

  #encodeComposite(value: unknown): string {
    if (isRawJSON(value)) throw this.#buildError("is raw JSON, which would be read back parsed");
    const isArray = Array.isArray(value) && Array.isArray(Object.getPrototypeOf(value));
    if ((isArray || isPlainObject(value)) && hasSymbolKey(value)) {
      throw this.#buildError("has a symbol as a key, which JSON would drop");
    }
    if (isArray) {
      if (!hasOnlyElements(value)) {
        throw this.#buildError("is an array with holes or named properties, which JSON would lose");
      }
      return `[${Array.from(value, (element, index) => this.#encodeMember(index, element)).join()}]`;
    }
    if (isPlainObject(value) && !(this.#allowsTags && Object.hasOwn(value, TAG))) {
      let members = "";
      for (const [key, member] of Object.entries(value)) {
        if (member === undefined) continue;
        members += `${members && ","}${JSON.stringify(key)}:${this.#encodeMember(key, member)}`;
      }
      return `{${members}}`;
    }
    for (const [name, type] of this.#allowsTags ? TAGGED_TYPES : []) {
      if (!type.isInstance(value)) continue;
      return `{"${TAG}":"${name}","value":${this.encode(type.pack(value as never))}}`;
    }
    throw this.#buildError(`is ${describeValue(value)}, which would not be read back the same`);
  }

  #encodeMember(key: string | number, value: unknown): string {
    this.#path.push(key);
    const text = this.encode(value);
    this.#path.pop();
    return text;
  }

  #buildError(problem: string): InvalidValue {
    const path = this.#path.map((key) => `[${JSON.stringify(key)}]`).join("");
    return new InvalidValue("invalid_json", `${this.#subject}${path} ${problem}; use plain data`);
  }
}

function describeValue(value: unknown): string {
  if (value === undefined || typeof value === "number") return String(value);
  if (typeof value !== "object" || value === null) return `a ${typeof value}`;
  return `an instance of ${value.constructor?.name || "a class"}`;
}

/** For messages and other payloads, which are plain JSON. `subject` names `value` in an error. */
export function encodeJson(subject: string, value: unknown): string {
  return new Encoder(subject, false).encode(value);
}

/** For a tool's arguments and result, which may also hold the types in `TAGGED_TYPES`. */
export function encodeValue(subject: string, value: unknown): string {
  return new Encoder(subject, true).encode(value);
}

function reviveInteger(_key: string, value: unknown, context?: { source?: string }): unknown {
  const isInexact = typeof value === "number" && !Number.isSafeInteger(value);
  return isInexact && /^-?\d+$/.test(context?.source ?? "") ? BigInt(context!.source!) : value;
}

/** An integer past 2^53 becomes a bigint. */
export function decodeJson<T = unknown>(text: string): T {
  return /\d{16}/.test(text) ? JSON.parse(text, reviveInteger) : JSON.parse(text);
}

export function decodeValue<T = unknown>(text: string): T {
  const value = decodeJson(text);
  return (text.includes(`"${TAG}"`) ? unpackTags(value) : value) as T;
}

/** Not a reviver, since that would delete each member that becomes `undefined`. */
function unpackTags(value: unknown): unknown {
  if (Array.isArray(value)) return value.map(unpackTags);
  if (!isPlainObject(value)) return value;
  const entries = Object.entries(value).map(([key, member]) => [key, unpackTags(member)]);
  const object = Object.fromEntries(entries);
  const type = entries.length === 2 && "value" in object && TAGGED_TYPES.get(object[TAG]);
  try {
    return type ? type.unpack(object.value as never) : object;
  } catch {
    // Another writer's data only resembles a tag.
    return object;
  }
}
