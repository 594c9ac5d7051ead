// Whole words, "quoted phrases", prefixes* and alternatives joined by OR, without regard to case or accents.
const UNSPACED = "[\\p{sc=Han}\\p{sc=Hiragana}\\p{sc=Katakana}\\p{sc=Thai}\\p{sc=Lao}\\p{sc=Myanmar}\\p{sc=Khmer}]";
const IN_WORD = `(?!${UNSPACED})[\\p{L}\\p{M}\\p{N}]`;
const BETWEEN_WORDS = "[^\\p{L}\\p{M}\\p{N}\\n]+";
const OUTER_PUNCTUATION = /^[(\[,.;:!?]+(?=[\p{L}\p{N}])|(?<=[\p{L}\p{M}\p{N}*])[)\],.;:!?]+$/gu;

// Each composed letter becomes its base letter, so the indices of a match are valid in `text`.
function removeAccents(text) {
  return text.replace(/[\u00c0-\u052f\u1e00-\u1fff]/g, letter => letter.normalize("NFD")[0]);
}

// The characters that must not be adjacent to this end of a term. So "cat" is not in "catch", but 7010 is in "video7010".
function getContinuationPattern(character) {
  if (/\p{N}/u.test(character)) return "\\p{N}";
  return new RegExp(IN_WORD, "u").test(character) ? IN_WORD : "(?!)";
}

// An English noun with a regular plural matches in both numbers.
function listNumberForms(word) {
  if (!/^[a-z]{3,}$/i.test(word)) return [word];
  const plural = word.replace(/([^aeiou])y$|(s|x|ch|sh)$|$/i, (_, consonant, sibilant) =>
    consonant ? `${consonant}ies` : sibilant ? `${sibilant}es` : "s");
  const singulars = [word.replace(/(?<!s)s$/i, ""), word.replace(/(?<=s|x|ch|sh)es$/i, ""), word.replace(/ies$/i, "y")];
  return [word, plural, ...singulars.filter(form => form.length > 2)];
}

function buildTermSource(term) {
  const isPrefix = term.endsWith("*") && term.length > 1;
  const characters = [...(isPrefix ? term.slice(0, -1) : term)];
  const body = characters.join("").replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&").replace(/['’]/g, "['’]").replace(/\s+/g, BETWEEN_WORDS);
  const ending = isPrefix ? `(?:${IN_WORD})*` : `(?!${getContinuationPattern(characters.at(-1))})`;
  return `(?<!${getContinuationPattern(characters[0])})${body}${ending}`;
}

// A text matches if it matches every pattern.
function parseQuery(query) {
  const terms = removeAccents(query.normalize()).replace(/[“”„]/g, '"').matchAll(/"([^"]*)"?|([^\s"]+)/g);
  const groups = [];
  let isAlternative = false;
  for (const [, phrase, word] of terms) {
    if (word === "OR" && groups.length) {
      isAlternative = true;
    } else if (word ?? phrase.trim()) {
      const forms = word ? listNumberForms(word.replace(OUTER_PUNCTUATION, "")) : [phrase.trim()];
      groups.push([...(isAlternative ? groups.pop() : []), ...new Set(forms)]);
      isAlternative = false;
    }
  }
  return groups.map(forms => new RegExp(forms.map(buildTermSource).join("|"), "giu"));
}

// The start and end of every match, in order.
function findMatchRanges(text, patterns) {
  const matches = patterns.flatMap(pattern => [...removeAccents(text).matchAll(pattern)]);
  return matches.map(match => [match.index, match.index + match[0].length]).sort((a, b) => a[0] - b[0]);
}
