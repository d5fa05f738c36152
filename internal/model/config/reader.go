package config

import (
	"encoding/json"
	"fmt"
	"reflect"
	"slices"
	"strings"
)

// Reader takes fields from an Object and remembers the first fault. Its copies and its children
// share that fault.
type Reader struct {
	Object
	// path is the prefix of field names in messages, as in "delegates[1].".
	path  string
	first *error
}

func newReader(o Object, path string) Reader {
	return Reader{Object: o, path: path, first: new(error)}
}

// lenientReader is for an object whose faults are someone else's to report.
func lenientReader(o Object) Reader { return newReader(o, "") }

// fault returns the first fault that has been noted, or nil.
func (r Reader) fault() error { return *r.first }

// Fail notes a fault that has its field already, unless an earlier one has been noted. It does
// nothing for nil.
func (r Reader) Fail(fault error) {
	if *r.first == nil {
		*r.first = fault
	}
}

// Failf notes a fault in the value of key, unless an earlier one has been noted.
func (r Reader) Failf(key, format string, args ...any) NotedFault {
	fault := Faultf(r.path+key, format, args...)
	r.Fail(fault)
	return NotedFault{fault}
}

// NotedFault is a fault that a Reader has dealt with, and that can still get a fix. It is not an
// error, so nobody need check it.
type NotedFault struct{ fault *Error }

// Fixf says what to do about the fault.
func (f NotedFault) Fixf(format string, args ...any) { f.fault.Fix = fmt.Sprintf(format, args...) }

// Child returns the reader of an object within r's, which messages name by path.
func (r Reader) Child(path string, o Object) Reader {
	return r.other(r.path+path+".", o)
}

// readChild returns the reader of the object under key. Its Object is nil if there is none.
func (r Reader) readChild(key string) Reader {
	return r.Child(key, Read[Object](r, key, nil))
}

// other returns the reader of an object that is not within r's, but shares its fault.
func (r Reader) other(path string, o Object) Reader {
	return Reader{Object: o, path: path, first: r.first}
}

// Read returns the value of key, or fallback if it is absent or has another type.
func Read[T any](r Reader, key string, fallback T) T {
	raw, ok := r.Lookup(key)
	if !ok {
		return fallback
	}
	var value T
	if err := json.Unmarshal(raw, &value); err != nil {
		r.Failf(key, "want %s, not %.60s", describeType(reflect.TypeFor[T]()), raw)
		return fallback
	}
	return value
}

func describeType(t reflect.Type) string {
	switch t.Kind() {
	case reflect.Bool:
		return "true or false"
	case reflect.String:
		return "a string"
	case reflect.Int:
		return "a whole number"
	case reflect.Slice:
		return "a list in which each item is " + describeType(t.Elem())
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

// checkDepth refuses deep nesting in an object that is itself at the given level.
// A record wraps the input in more levels, and encoding/json writes deeper
// documents than it reads. So without a limit, an ADD could store a record that its DEL cannot read.
func (r Reader) checkDepth(level int) {
	for _, key := range r.sortedKeys() {
		if level+depth(r.Object[key]) > MaxDepth {
			r.Failf(shortened(key), "exceeds the limit of %d levels of nesting", MaxDepth).Fixf("flatten the value, or remove the key")
		}
	}
}

// depth returns how deeply the lists and objects of a valid JSON value nest.
func depth(value json.RawMessage) (deepest int) {
	level := 0
	inString := false
	for i := 0; i < len(value); i++ {
		switch c := value[i]; {
		case c == '\\':
			i++ // the next byte is escaped
		case c == '"':
			inString = !inString
		case inString:
			// Brackets are only text here.
		case c == '[' || c == '{':
			level++
			deepest = max(deepest, level)
		case c == ']' || c == '}':
			level--
		}
	}
	return deepest
}

// shortened cuts an unknown key to a length that suits a message.
func shortened(key string) string { return fmt.Sprintf("%.60s", key) }
