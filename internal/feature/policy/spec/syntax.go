package spec

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/tailscale/hujson"

	"nomad-bridge-cni/internal/model/config"
)

// Offset is a place in a policy's text.
type Offset int

// In returns the line and column, from 1.
func (o Offset) In(text string) (line, column int) {
	before := text[:min(int(o), len(text))]
	return strings.Count(before, "\n") + 1, utf8.RuneCountInString(before[strings.LastIndexByte(before, '\n')+1:]) + 1
}

// Error is a fault at a place in a policy file.
type Error struct {
	Line    int    `json:"line"`
	Column  int    `json:"column"`
	Message string `json:"message"`
}

func (e *Error) Error() string {
	return fmt.Sprintf("line %d, column %d: %s", e.Line, e.Column, e.Message)
}

func errorAt(text string, at Offset, message string) *Error {
	line, column := at.In(text)
	return &Error{line, column, message}
}

// parseJSON reads JSON with comments and trailing commas.
func parseJSON(text string) (*hujson.Value, error) {
	// The parser recurses without a limit of its own.
	const maxBrackets = 50_000
	switch {
	case len(text) > MaxSize:
		return nil, errorAt(text, 0, fmt.Sprintf("the file exceeds the limit of %d KiB; shorten it with wildcards", MaxSize>>10))
	case strings.Count(text, "[")+strings.Count(text, "{") > maxBrackets:
		return nil, errorAt(text, 0, fmt.Sprintf("the file has over %d lists and objects; shorten it with wildcards", maxBrackets))
	case strings.TrimSpace(text) == "":
		return nil, errorAt(text, 0, `the file is empty; the least policy is {"version": 1}`)
	}
	root, err := hujson.Parse(append([]byte(text), '\n')) // a last comment needs its line's end
	if err == nil {
		return &root, nil
	}
	line, at := 1, 1
	_, _ = fmt.Sscanf(err.Error(), "hujson: line %d, column %d", &line, &at) // The error has the place only as text.
	for _, earlier := range strings.SplitAfter(text+"\n", "\n")[:line-1] {
		at += len(earlier)
	}
	return nil, errorAt(text, Offset(at-1), "malformed JSON: "+errors.Unwrap(err).Error())
}

// reader takes values apart and remembers the first fault. A nil value is a key that
// is left out.
type reader struct {
	text string
	err  *Error
}

func (r *reader) failf(at *hujson.Value, format string, args ...any) {
	if r.err == nil {
		r.err = errorAt(r.text, Offset(at.StartOffset), fmt.Sprintf(format, args...))
	}
}

// fields is an object whose keys are known to be right.
type fields []hujson.ObjectMember

func (f fields) get(key string) *hujson.Value {
	for i := range f {
		if name := f[i].Name.Value.(hujson.Literal); string(name[1:len(name)-1]) == key {
			return &f[i].Value
		}
	}
	return nil
}

func (r *reader) object(v *hujson.Value, what string, keys ...string) fields {
	object, ok := v.Value.(*hujson.Object)
	if !ok {
		r.failf(v, "%s must be an object, in { }", what)
		return nil
	}
	f := fields(object.Members)
	for i := 0; i < len(f) && r.err == nil; i++ {
		name := f[i].Name.Value.(hujson.Literal)
		key := string(name[1 : len(name)-1])
		switch {
		case !slices.Contains(keys, key):
			r.failf(&f[i].Name, "unknown key %.60q in %s; %s", key, what, suggest(key, keys))
		case f[:i].get(key) != nil:
			r.failf(&f[i].Name, "%q is given twice in %s; keep one", key, what)
		}
	}
	return f
}

func suggest(word string, known []string) string {
	// The nearest spelling would not find what these common mistakes mean.
	meant := map[string]string{"from": "to", "to": "from", "selector": "select", "protocol": "ports"}[word]
	if !slices.Contains(known, meant) {
		meant = config.Nearest(word, known)
	}
	if meant != "" {
		return fmt.Sprintf("did you mean %q?", meant)
	}
	return `use one of "` + strings.Join(known, `", "`) + `"`
}

func (r *reader) list(v *hujson.Value, key string) []hujson.Value {
	if v == nil || r.err != nil {
		return nil
	}
	array, ok := v.Value.(*hujson.Array)
	if !ok {
		r.failf(v, "%q must be a list, in [ ]", key)
		return nil
	}
	return array.Elements
}

// string returns "" for a key that is left out, and refuses an empty value.
func (r *reader) string(v *hujson.Value, key string) string {
	if v == nil {
		return ""
	}
	literal, _ := v.Value.(hujson.Literal)
	if v.Value.Kind() != '"' {
		r.failf(v, "%q takes text in double quotes", key)
		return ""
	}
	text := string(literal[1 : len(literal)-1])
	if strings.Contains(text, `\`) {
		text = literal.String()
	}
	switch {
	case text == "" || len(text) > maxName:
		r.failf(v, "%q takes 1 to %d characters", key, maxName)
	case !utf8.ValidString(text):
		r.failf(v, "%q is not UTF-8; save the file in that encoding", key)
	case strings.TrimSpace(text) != text:
		r.failf(v, "%q starts or ends with a space; remove it", key)
	case strings.ContainsFunc(text, func(c rune) bool { return !unicode.IsPrint(c) }):
		r.failf(v, "%q has an invisible character, in %+.60q; remove it", key, text)
	}
	return text
}

func (r *reader) bool(v *hujson.Value, key string) bool {
	if v != nil && v.Value.Kind() != 't' && v.Value.Kind() != 'f' {
		r.failf(v, "%q takes true or false, without quotes", key)
	}
	return v != nil && v.Value.Kind() == 't'
}

// chooses reads a key with two values, of which usual is the default. It reports whether the value is other.
func (r *reader) chooses(v *hujson.Value, key, usual, other string) bool {
	value := r.string(v, key)
	if v != nil && value != usual && value != other {
		r.failf(v, "%q cannot be %.60q; %s", key, value, suggest(value, []string{usual, other}))
	}
	return value == other
}
