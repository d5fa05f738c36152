package pool

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/netip"
	"strconv"
	"strings"
	"time"

	"nomad-bridge-cni/internal/cnierr"
)

const (
	// Root starts the path of every variable.
	Root = "nomad-cluster-ipam/"
	// format is the version of what the variables hold.
	format = "1"
)

// block holds the leases of blockSize neighbouring addresses.
type block struct {
	Leases map[netip.Addr]Lease `json:"leases,omitempty"`
	// Last is the address that was handed out last. The next comes after it, so that
	// a freed address rests for as long as possible.
	Last netip.Addr `json:"last,omitzero"`
	// Full says that the last node to take an address here saw no other in its
	// ranges, and that none has been freed since.
	Full bool `json:"full,omitempty"`
}

// binding says which addresses a name stands for.
type binding struct {
	Name  Name         `json:"name"`
	Addrs []netip.Addr `json:"addresses,omitempty"`
}

// dir returns the start of the pool's paths. Nomad allows 128 of [A-Za-z0-9_~/-].
func (p *Pool) dir() string {
	name := strings.ReplaceAll(p.Network, ".", "~")
	if len(name) > 56 {
		name = name[:24] + "~" + digest(p.Network)
	}
	return Root + name + "/"
}

func (p *Pool) blockDir() string { return p.dir() + "blocks/" }

func (p *Pool) blockPath(addr netip.Addr) string {
	return p.blockDir() + strings.NewReplacer(".", "-", ":", "_").Replace(blockOf(addr).String())
}

func (p *Pool) namePath(name Name) string { return p.dir() + "names/" + digest(name.String()) }

func (p *Pool) fullPath() string { return p.dir() + "full" }

func digest(text string) string { return fmt.Sprintf("%.16x", sha256.Sum256([]byte(text))) }

// load reads a variable. One that does not exist yields the zero value at index 0.
func load[T any](ctx context.Context, p *Pool, path string) (value T, index uint64, err error) {
	v, err := p.Cluster.Read(ctx, path)
	switch {
	case err != nil || v.Index == 0:
		return value, 0, err
	case v.Items["version"] != format:
		return value, 0, cnierr.Decode.Errorf("variable %s has format version %.20q, and this release knows %s; upgrade the plugin on this node",
			path, v.Items["version"], format)
	}
	if err := json.Unmarshal([]byte(v.Items["data"]), &value); err != nil {
		return value, 0, cnierr.Decode.Errorf("variable %s is damaged: %w; restore it with `nomad var put`", path, err)
	}
	return value, v.Index, nil
}

// update applies change to a variable until a write succeeds, and returns the new
// index. It writes even if nothing changed, which voids writes still on their way.
// If change fails, update returns the index that change saw.
//
// change may be shown its own earlier work.
func update[T any](ctx context.Context, p *Pool, path string, change func(value *T, index uint64) error) (uint64, error) {
	for attempt := 0; ; attempt++ {
		value, index, err := load[T](ctx, p, path)
		if err == nil {
			err = change(&value, index)
		}
		if err != nil {
			return index, err
		}
		data, err := json.Marshal(value)
		if err != nil {
			return 0, err
		}
		// Nomad may skip a write that changes nothing, so "after" always differs.
		items := map[string]string{"version": format, "after": strconv.FormatUint(index, 10), "data": string(data)}
		if index, err = p.Cluster.Write(ctx, path, Variable{items, index}); !errors.Is(err, ErrConflict) {
			return index, err
		}
		if err := p.pause(ctx, attempt); err != nil {
			return 0, fmt.Errorf("other nodes keep changing %s: %w", path, err)
		}
	}
}

// pause waits for a random time, which grows with the attempts, so that rivals part.
func (p *Pool) pause(ctx context.Context, attempt int) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(time.Duration(p.Rand.Int64N(int64(10*time.Millisecond) << min(attempt, 5)))):
		return nil
	}
}
