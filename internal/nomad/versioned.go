package nomad

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"nomad-bridge-cni/internal/linux/pace"
	"nomad-bridge-cni/internal/model/cnierr"
)

const (
	// MaxSize is the most that Nomad allows for a variable's keys and values together.
	MaxSize = 64 << 10
	// format is the version of what the variables hold.
	format = "1"
)

// ErrConflict says that a variable no longer has the index that a write expected.
// The cause may be an earlier copy of that same write.
var ErrConflict = errors.New("the variable has changed")

// Variable is one version of a Nomad Variable. Index is 0 if it does not exist.
type Variable struct {
	Items map[string]string
	Index uint64
	// Written is when the leader took this version, in nanoseconds since 1970. Only a read sets it.
	Written int64
}

// SizeOf returns what counts towards MaxSize.
func SizeOf(items map[string]string) (size int) {
	for key, value := range items {
		size += len(key) + len(value)
	}
	return size
}

// Store holds variables.
type Store interface {
	Read(ctx context.Context, path string) (Variable, error)
	// Write stores v.Items if the variable is still at v.Index, and returns its new
	// index. After any error but ErrConflict, the write may yet be applied.
	Write(ctx context.Context, path string, v Variable) (uint64, error)
	// List returns the index of each variable whose path starts with prefix. It leaves
	// out those that the caller may not list.
	List(ctx context.Context, prefix string) (map[string]uint64, error)
}

// Dir returns the start of a network's paths. Nomad allows 128 of [A-Za-z0-9_~/-].
func Dir(root, network string) string {
	name := strings.ReplaceAll(network, ".", "~")
	if len(name) > 56 {
		name = name[:24] + "~" + Digest(network)
	}
	return root + name + "/"
}

// Digest stands for any text in a path.
func Digest(text string) string { return fmt.Sprintf("%.16x", sha256.Sum256([]byte(text))) }

var addrSpelling = strings.NewReplacer(".", "-", ":", "_")

// Addr spells an address for a path.
func Addr(addr netip.Addr) string { return addrSpelling.Replace(addr.String()) }

// FormatError is a variable that this release cannot read.
type FormatError struct {
	Path, Version string
	// Err is nil if the fault is in Version.
	Err error
}

func (e FormatError) Error() string {
	if e.Err != nil {
		return fmt.Sprintf("variable %s is damaged: %v; restore it with `nomad var put`", e.Path, e.Err)
	}
	return fmt.Sprintf("variable %s has format version %.20q, and this release knows %s; upgrade the plugin on this node",
		e.Path, e.Version, format)
}

func (e FormatError) Unwrap() error { return e.Err }

// Load reads a variable. One that does not exist yields the zero value at index 0.
// The index is also valid beside a FormatError.
func Load[T any](ctx context.Context, store Store, path string) (value T, index uint64, err error) {
	v, err := store.Read(ctx, path)
	if err != nil {
		return value, 0, err
	}
	value, err = Decode[T](path, v)
	return value, v.Index, err
}

// Decode returns what a variable holds, which is the zero value if it does not exist.
func Decode[T any](path string, v Variable) (value T, err error) {
	if v.Index == 0 {
		return value, nil
	}
	fault := FormatError{Path: path, Version: v.Items["version"]}
	if fault.Version != format {
		return value, cnierr.Decode.Wrap(fault)
	}
	fault.Err = json.Unmarshal([]byte(v.Items["data"]), &value)
	if fault.Err != nil {
		return value, cnierr.Decode.Wrap(fault)
	}
	return value, nil
}

// Replace writes a variable that is at index, and returns as Store.Write does.
func Replace[T any](ctx context.Context, store Store, path string, value T, index uint64) (uint64, error) {
	data, err := json.Marshal(value)
	if err != nil {
		return 0, err
	}
	// Nomad may skip a write that changes nothing, so "after" always differs.
	items := map[string]string{"version": format, "after": strconv.FormatUint(index, 10), "data": string(data)}
	return store.Write(ctx, path, Variable{Items: items, Index: index})
}

// Update applies change to a variable until a write succeeds, and returns the new
// index. It writes even if nothing changed, which voids writes still on their way.
// If change fails, Update returns the index that change saw.
//
// A write can be applied and still report a conflict, so change may be shown its own earlier work.
func Update[T any](
	ctx context.Context, store Store, jitter *rand.Rand, path string, change func(value *T, index uint64) error,
) (uint64, error) {
	for attempt := 0; ; attempt++ {
		value, index, err := Load[T](ctx, store, path)
		if err != nil {
			return 0, err
		}
		if err := change(&value, index); err != nil {
			return index, err
		}
		index, err = Replace(ctx, store, path, value, index)
		if !errors.Is(err, ErrConflict) {
			return index, err
		}
		if err := Pause(ctx, jitter, attempt); err != nil {
			return 0, fmt.Errorf("other nodes keep changing %s: %w", path, err)
		}
	}
}

// Pause waits for a random time, which grows with the attempts, so that rival writers stop colliding.
func Pause(ctx context.Context, jitter *rand.Rand, attempt int) error {
	pace.Sleep(ctx, time.Duration(jitter.Int64N(int64(10*time.Millisecond)<<min(attempt, 5))))
	return ctx.Err()
}
