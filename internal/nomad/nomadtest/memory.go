package nomadtest

import (
	"context"
	"fmt"
	"maps"
	"regexp"
	"strings"
	"sync/atomic"

	"nomad-bridge-cni/internal/nomad"
)

// Memory is a store with Nomad's check-and-set and limits, and no faults. Only its reads
// may run side by side.
type Memory struct {
	// Versions holds every version of each variable, oldest first.
	Versions map[string][]nomad.Variable
	// Index is that of the latest write.
	Index    uint64
	Requests atomic.Int64
}

// NewMemory returns an empty store.
func NewMemory() *Memory { return &Memory{Versions: map[string][]nomad.Variable{}} }

// Latest is Read without the request.
func (m *Memory) Latest(path string) nomad.Variable {
	if all := m.Versions[path]; len(all) > 0 {
		return all[len(all)-1]
	}
	return nomad.Variable{}
}

// Read implements nomad.Store.
func (m *Memory) Read(_ context.Context, path string) (nomad.Variable, error) {
	m.Requests.Add(1)
	return m.Latest(path), nil
}

var validPath = regexp.MustCompile(`^[a-zA-Z0-9_~/-]{1,128}$`)

// Write implements nomad.Store.
func (m *Memory) Write(_ context.Context, path string, v nomad.Variable) (uint64, error) {
	m.Requests.Add(1)
	size := 0
	for key, value := range v.Items {
		size += len(key) + len(value)
	}
	switch {
	case size > nomad.MaxSize || !validPath.MatchString(path):
		return 0, fmt.Errorf("too large or misnamed: %d bytes at %q", size, path)
	case v.Index != m.Latest(path).Index:
		return 0, nomad.ErrConflict
	}
	m.Index++
	m.Versions[path] = append(m.Versions[path], nomad.Variable{Items: v.Items, Index: m.Index})
	return m.Index, nil
}

// Put writes whatever the variable's index is.
func (m *Memory) Put(ctx context.Context, path string, items map[string]string) (uint64, error) {
	return m.Write(ctx, path, nomad.Variable{Items: items, Index: m.Latest(path).Index})
}

// List implements nomad.Store.
func (m *Memory) List(_ context.Context, prefix string) (map[string]uint64, error) {
	m.Requests.Add(1)
	indexes := map[string]uint64{}
	for path := range m.Versions {
		if strings.HasPrefix(path, prefix) {
			indexes[path] = m.Latest(path).Index
		}
	}
	return indexes, nil
}

// Await is a blocking list that returns at once.
func (m *Memory) Await(ctx context.Context, prefix string, _ uint64) (map[string]uint64, uint64, error) {
	indexes, err := m.List(ctx, prefix)
	return indexes, m.Index, err
}

// AwaitVariable is a blocking read that returns at once.
func (m *Memory) AwaitVariable(ctx context.Context, path string, _ uint64) (nomad.Variable, uint64, error) {
	v, err := m.Read(ctx, path)
	return v, m.Index, err
}

// Snapshot returns a function that restores the variables as they are now. As in Nomad, later writes
// then still get higher indexes than any before.
func (m *Memory) Snapshot() (restore func()) {
	saved := map[string][]nomad.Variable{}
	for path := range m.Versions {
		saved[path] = []nomad.Variable{m.Latest(path)}
	}
	return func() { m.Versions = maps.Clone(saved) }
}
