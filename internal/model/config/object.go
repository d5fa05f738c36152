package config

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"nomad-bridge-cni/internal/model/cnierr"
)

// Object is a JSON object whose values stay as they were written. Its keys match
// in any letter case, as they do in every plugin that uses encoding/json.
type Object map[string]json.RawMessage

// Lookup returns the value of key. A null counts as absent.
func (o Object) Lookup(key string) (json.RawMessage, bool) {
	value, ok := o[key]
	if !ok {
		value, ok = o.lookupInAnyCase(key)
	}
	return value, ok && string(value) != "null"
}

func (o Object) lookupInAnyCase(key string) (json.RawMessage, bool) {
	for _, name := range o.sortedKeys() {
		if strings.EqualFold(name, key) {
			return o[name], true
		}
	}
	return nil, false
}

func (o Object) sortedKeys() []string { return slices.Sorted(maps.Keys(o)) }

// Nested returns a copy of the object under key. It is nil if the value is absent or no object.
func (o Object) Nested(key string) (child Object) {
	if raw, ok := o.Lookup(key); ok {
		_ = json.Unmarshal(raw, &child) // any other value leaves it nil
	}
	return child
}

// text returns the string under key. It is empty if the value is absent or no string.
func (o Object) text(key string) string { return Read(lenientReader(o), key, "") }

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

// Marshal encodes a value. It is for types whose encoding cannot fail, and panics if it does.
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
	lineStart := bytes.LastIndexByte(before, '\n') + 1
	line = bytes.Count(before, []byte{'\n'}) + 1
	column = utf8.RuneCount(before[lineStart:]) + 1
	return line, column
}

// Type returns the plugin type of an entry.
func (o Object) Type() string { return o.text("type") }

// Name returns the network name in a plugin's input, or "" if it has no valid one.
func (o Object) Name() string {
	name := o.text("name")
	if !isName(name, maxName) {
		return ""
	}
	return name
}
