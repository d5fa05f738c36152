package config

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/model/cnierr"
)

// Object is a JSON object whose values stay as they were written. Its keys match
// in any letter case, as they do in every plugin that uses encoding/json.
type Object map[string]json.RawMessage

// Lookup returns the value of key. A null counts as absent.
func (o Object) Lookup(key string) (json.RawMessage, bool) {
	value, ok := o[key]
	if !ok {
		for _, name := range slices.Sorted(maps.Keys(o)) {
			if ok = strings.EqualFold(name, key); ok {
				value = o[name]
				break
			}
		}
	}
	return value, ok && string(value) != "null"
}

// Has reports whether key has a value.
func (o Object) Has(key string) bool {
	_, ok := o.Lookup(key)
	return ok
}

// Delete removes keys in all their spellings.
func (o Object) Delete(keys ...string) {
	maps.DeleteFunc(o, func(name string, _ json.RawMessage) bool {
		return among(keys, name)
	})
}

// Set replaces key in all its spellings.
func Set[T any](o Object, key string, value T) {
	o.Delete(key)
	o[key] = Marshal(value)
}

// Marshal encodes a value of a type that always can be.
func Marshal[T any](value T) json.RawMessage {
	data, err := json.Marshal(value)
	if err != nil {
		panic(fmt.Sprintf("encode %T: %v", value, err))
	}
	return data
}

// ParseObject decodes a document, and says where a malformed one goes wrong.
func ParseObject(data []byte) (Object, error) {
	if len(data) > MaxInput {
		return nil, Faultf("", "the configuration exceeds the limit of %d MiB", MaxInput>>20).Fixf("make it smaller")
	}
	var o Object
	err := json.Unmarshal(data, &o)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		line, column := Position(data, int(syntax.Offset)-1)
		return nil, cnierr.Decode.Errorf("malformed JSON at line %d, column %d: %w; correct the conflist there", line, column, err)
	}
	if err != nil || o == nil {
		return nil, cnierr.Decode.Errorf("the configuration must be a JSON object, in braces")
	}
	return o, nil
}

// Position returns the line and column, from 1, of the byte at offset.
func Position(data []byte, offset int) (line, column int) {
	before := data[:min(max(offset, 0), len(data))]
	start := bytes.LastIndexByte(before, '\n') + 1
	return bytes.Count(before, []byte{'\n'}) + 1, len(bytes.Runes(before[start:])) + 1
}

// Reader takes fields from an Object and remembers the first fault.
type Reader struct {
	Object
	// path is the prefix of field names in messages, as in "delegates[1].".
	path string
	err  *error
}

// Failf notes a fault in the value of key, unless an earlier one has been noted.
func (r Reader) Failf(key, format string, args ...any) NotedFault {
	fault := Faultf(r.path+key, format, args...)
	if *r.err == nil {
		*r.err = fault
	}
	return NotedFault{fault}
}

// Fail notes a fault that has its field already. It does nothing for nil.
func (r Reader) Fail(fault error) { *r.err = cmp.Or(*r.err, fault) }

// NotedFault is a fault that the reader has dealt with, and that can still get a fix.
type NotedFault struct{ fault *Error }

// Fixf says what to do about the fault.
func (f NotedFault) Fixf(format string, args ...any) { f.fault.Fix = fmt.Sprintf(format, args...) }

// Child returns the reader of an object within r's, which messages name by path.
func (r Reader) Child(path string, o Object) Reader {
	return Reader{o, r.path + path + ".", r.err}
}

// checkDepth refuses deep nesting in an object that is itself at the given level.
// A record wraps the input in more levels, and encoding/json writes deeper
// documents than it reads.
func (r Reader) checkDepth(level int) {
	for _, key := range slices.Sorted(maps.Keys(r.Object)) {
		if level+depth(r.Object[key]) > MaxDepth {
			r.Failf(fmt.Sprintf("%.60s", key), "exceeds the limit of %d levels of nesting", MaxDepth).Fixf("flatten the value, or remove the key")
		}
	}
}

// depth returns how deeply the lists and objects of a valid JSON value nest.
func depth(value json.RawMessage) (deepest int) {
	level, quoted := 0, false
	for i := 0; i < len(value); i++ {
		switch c := value[i]; {
		case c == '\\':
			i++
		case c == '"':
			quoted = !quoted
		case quoted:
		case c == '[' || c == '{':
			level++
			deepest = max(deepest, level)
		case c == ']' || c == '}':
			level--
		}
	}
	return deepest
}

// Read returns the value of key, or fallback if it is absent.
func Read[T any](r Reader, key string, fallback T) T {
	raw, ok := r.Lookup(key)
	if !ok {
		return fallback
	}
	var value T
	if json.Unmarshal(raw, &value) != nil {
		r.Failf(key, "want %s, not %.60s", describe(reflect.TypeFor[T]()), raw)
		return fallback
	}
	return value
}

func describe(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Bool:
		return "true or false"
	case reflect.String:
		return "a string"
	case reflect.Int:
		return "a whole number"
	case reflect.Slice:
		return "a list in which each item is " + describe(t.Elem())
	default:
		return "an object"
	}
}

// Choose reads a key that has a fixed set of values, in any letter case.
func Choose[T ~string](r Reader, key string, fallback T, options ...T) T {
	value := T(strings.ToLower(Read(r, key, "")))
	if value == "" {
		return fallback
	}
	if !slices.Contains(options, value) {
		r.Failf(key, "%q is unknown", value).Fixf("use one of %q", options)
		return fallback
	}
	return value
}

// Type returns the plugin type of an entry.
func (o Object) Type() string {
	var err error
	return Read(Reader{o, "", &err}, "type", "")
}

// Name returns the network name in a plugin's input, or "" if it has no valid one.
func (o Object) Name() string {
	var err error
	if name := Read(Reader{o, "", &err}, "name", ""); isName(name, maxName) {
		return name
	}
	return ""
}
