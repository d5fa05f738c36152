package tables

import (
	"fmt"
	"sync"

	"nomad-bridge-cni/internal/feature/policy/spec"
)

// parsed remembers the last text of each policy file, since a large one takes long to parse.
// A layout is never changed once it is made, so goroutines may share it.
var parsed = struct {
	sync.Mutex
	byFile map[string]parsedText
}{byFile: map[string]parsedText{}}

type parsedText struct {
	text   string
	layout *layout
	err    error
}

// Parse is spec.Parse, but does its work only once while a file's text stays the same.
// The caller must not change the policy.
func Parse(file, text string) (*spec.Policy, error) {
	l, err := layoutOf(file, text)
	if err != nil {
		return nil, err
	}
	return l.Policy, nil
}

// Index returns what spec.Realm.Index should be.
func Index(file, text string) (string, error) {
	l, err := layoutOf(file, text)
	if err != nil {
		return "", err
	}
	return l.index.text, nil
}

func layoutOf(file, text string) (*layout, error) {
	parsed.Lock()
	defer parsed.Unlock()
	last, known := parsed.byFile[file]
	if !known || last.text != text {
		last = parse(file, text)
		parsed.byFile[file] = last
	}
	return last.layout, last.err
}

func parse(file, text string) parsedText {
	policy, err := spec.Parse(text)
	if err != nil {
		return parsedText{text: text, err: fmt.Errorf("%s: %w", file, err)}
	}
	return parsedText{text: text, layout: layOut(policy)}
}
