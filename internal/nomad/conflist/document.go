package conflist

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/tailscale/hujson"

	"nomad-bridge-cni/internal/linux/textfile"
	"nomad-bridge-cni/internal/model/config"
)

// Position is a place in a file, from line 1 and column 1. It is zero for the
// file as a whole.
type Position struct{ Line, Column int }

// document is a file as a person saved it, read as they meant it.
type document struct {
	// text is UTF-8. root has its comments and trailing commas blanked out, so
	// that offsets still match.
	text []byte
	root hujson.Value
	// flaws are what we read past, and a runtime would not.
	flaws []Fault
}

func parseDocument(data []byte) (*document, *Fault) {
	d := decode(data)
	if len(bytes.TrimSpace(d.text)) == 0 {
		return nil, d.invalid(0, "the file is empty", "write a conflist into it, or remove it")
	}
	syntax, malformed := errors.AsType[*json.SyntaxError](json.Unmarshal(d.text, new(json.RawMessage)))
	// hujson has no limit of its own on nesting.
	tooDeep := malformed && strings.Contains(syntax.Error(), "max depth")
	brackets := bytes.Count(d.text, []byte("[")) + bytes.Count(d.text, []byte("{"))
	if tooDeep || brackets > maxBrackets {
		return nil, &Fault{Kind: Invalid, Cause: "the file has far more brackets than any conflist", Fix: "move it elsewhere"}
	}
	var err error
	// hujson wants a newline after a comment on the last line.
	if d.root, err = hujson.Parse(append(bytes.Clone(d.text), '\n')); err != nil {
		return nil, d.syntaxFault(err)
	}
	if malformed {
		d.noteExtension(int(syntax.Offset) - 1)
	}
	d.root.Standardize()
	if d.root.Value.Kind() != '{' {
		return nil, d.invalid(d.root.StartOffset, "a conflist is a JSON object, and this is not",
			`write it as {"cniVersion": "1.0.0", "name": "NAME", "plugins": [...]}`)
	}
	return d, nil
}

// noteExtension notes what hujson has accepted at the offset where plain JSON fails.
func (d *document) noteExtension(offset int) {
	what := "a comment"
	if d.text[offset] != '/' {
		what = "a trailing comma"
		offset = bytes.LastIndexByte(d.text[:offset], ',')
	}
	d.flaws = append(d.flaws, Fault{Kind: Unloadable, Position: d.position(offset), Cause: "JSON does not allow " + what})
}

func (d *document) invalid(offset int, cause, fix string) *Fault {
	return &Fault{Kind: Invalid, Position: d.position(offset), Cause: cause, Fix: fix}
}

const maxBrackets = 50_000

// decode notes an encoding that a runtime would not read.
func decode(data []byte) *document {
	d := &document{text: textfile.Decode(data)}
	if !bytes.Equal(data, d.text) {
		cause := "the file is UTF-16, not UTF-8"
		if bytes.HasPrefix(data, []byte("\ufeff")) {
			cause = "the file starts with a byte order mark (BOM)"
		}
		d.flaws = append(d.flaws, Fault{Kind: Unloadable, Position: Position{1, 1}, Cause: cause})
	}
	if !bytes.ContainsRune(d.text, '\n') {
		d.text = bytes.ReplaceAll(d.text, []byte("\r"), []byte("\n"))
	}
	return d
}

// syntaxFault names the slips that pasting from a web page or a script causes.
func (d *document) syntaxFault(err error) *Fault {
	var line, column int
	_, _ = fmt.Sscanf(err.Error(), "hujson: line %d, column %d:", &line, &column) // without them, the start will do
	lines := bytes.SplitAfter(d.text, []byte("\n"))
	before := bytes.Join(lines[:min(max(line, 1), len(lines))-1], nil)
	offset := min(len(before)+max(column-1, 0), len(d.text))
	cause := cmp.Or(errors.Unwrap(err), err).Error()
	malformed := fmt.Sprintf("malformed JSON: %.100s", cause)
	r, _ := utf8.DecodeRune(d.text[offset:])
	switch {
	case strings.Contains(cause, "unexpected EOF"):
		return d.invalid(offset, "the file ends before its JSON does", "close the open bracket, string or comment")
	case strings.ContainsRune("“”„‘’'", r):
		return d.invalid(offset, fmt.Sprintf("%c is not a JSON quotation mark", r), `use straight double quotes (")`)
	case r == '#':
		return d.invalid(offset, "JSON does not allow a # comment", "remove it")
	case r == '`':
		return d.invalid(offset, "a Markdown fence is not JSON", "remove the lines of backticks")
	case r == utf8.RuneError || r == 0: // UTF-32, and UTF-16 with no mark, have zero bytes
		return d.invalid(offset, "the text is not UTF-8", "save the file as UTF-8")
	case r != '"' && (!unicode.IsGraphic(r) || unicode.IsSpace(r)):
		return d.invalid(offset, fmt.Sprintf("JSON does not allow the invisible character %U", r), "replace it with a plain space")
	case strings.Contains(cause, "after top-level value"):
		return d.invalid(offset, "text follows the end of the conflist", "keep one JSON object in each file, and check the brackets")
	case unicode.IsLetter(r):
		return d.invalid(offset, malformed, "put keys and strings in double quotes, and write true, false and null in lower case")
	}
	return d.invalid(offset, malformed, "correct the file there")
}

func (d *document) position(offset int) Position {
	line, column := config.Position(d.text, offset)
	return Position{line, column}
}

// locate returns where a field such as "plugins[0].ipam.subnet" is, or else the
// nearest thing around it that the file has.
func (d *document) locate(field string) Position {
	value, offset := d.root, d.root.StartOffset
	for part := range strings.FieldsFuncSeq(field, func(r rune) bool { return strings.ContainsRune(".[]", r) }) {
		found := false
		switch parent := value.Value.(type) {
		case *hujson.Object:
			for _, member := range parent.Members {
				if strings.EqualFold(keyOf(member), part) {
					value, offset, found = member.Value, member.Name.StartOffset, true
				}
			}
		case *hujson.Array:
			if i, err := strconv.Atoi(part); err == nil && i >= 0 && i < len(parent.Elements) {
				value, offset, found = parent.Elements[i], parent.Elements[i].StartOffset, true
			}
		}
		if !found {
			break
		}
	}
	return d.position(offset)
}

func keyOf(member hujson.ObjectMember) string {
	name, _ := member.Name.Value.(hujson.Literal)
	return name.String()
}

// members returns the top-level keys and values, in the file's order.
func (d *document) members() (members []member) {
	if object, ok := d.root.Value.(*hujson.Object); ok {
		for _, m := range object.Members {
			members = append(members, member{keyOf(m), m.Value.Pack()})
		}
	}
	return members
}

type member struct {
	key   string
	value json.RawMessage
}

// object encodes members in their order, which a map would lose.
func object(members []member) json.RawMessage {
	parts := make([][]byte, len(members))
	for i, m := range members {
		parts[i] = fmt.Appendf(nil, "%s:%s", config.Marshal(m.key), m.value)
	}
	return fmt.Appendf(nil, "{%s}", bytes.Join(parts, []byte(",")))
}

// repeatedKey finds a key that an object has twice. Readers take the last without
// a word, which is seldom what was meant.
func (d *document) repeatedKey() *Fault {
	for value := range d.root.All() {
		parent, ok := value.Value.(*hujson.Object)
		if !ok {
			continue
		}
		seen := map[string]bool{}
		for _, m := range parent.Members {
			if seen[keyOf(m)] {
				return d.invalid(m.Name.StartOffset, fmt.Sprintf("the key %.60q is given twice", keyOf(m)), "keep one")
			}
			seen[keyOf(m)] = true
		}
	}
	return nil
}
