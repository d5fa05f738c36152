package lookups

import (
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"nomad-bridge-cni/internal/feature/policy/spec"
	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
)

// Dir is the directory of the files. It does not exist until there is one.
type Dir string

// In returns the one in a ledger.
func In(store ledger.Store) Dir { return Dir(filepath.Join(store.Dir, "lookups")) }

func (d Dir) path(container string) string { return filepath.Join(string(d), container) }

// Read returns a container's lookups, in no order. What cannot be read allows nothing.
func (d Dir) Read(container string) []spec.Lookup { return d.Open(container).All() }

// Has reports whether a container has a file.
func (d Dir) Has(container string) bool {
	_, err := os.Lstat(d.path(container))
	return err == nil
}

// Remove deletes a container's file.
func (d Dir) Remove(container string) error {
	if err := os.Remove(d.path(container)); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	return nil
}

// RemoveAllBut deletes the files of all other containers. With none to keep, it deletes the directory too.
func (d Dir) RemoveAllBut(containers map[string]bool) (err error) {
	names, _ := files.Names(string(d)) // Mostly there is no directory.
	for _, name := range names {
		container, _, _ := strings.Cut(strings.TrimPrefix(name, "."), ".") // It may be that of a temporary file.
		if !containers[container] {
			err = errors.Join(err, d.Remove(name))
		}
	}
	if len(containers) == 0 {
		_ = os.Remove(string(d))
	}
	return err
}

// entry is one line of a file. A refusal has no address.
type entry struct {
	name string
	addr netip.Addr
	// ends is a time since boot.
	ends time.Duration
}

const noAddr = "-"

func (e entry) appendTo(text []byte) []byte {
	addr := noAddr
	if e.addr.IsValid() {
		addr = e.addr.String()
	}
	return fmt.Appendf(text, "%d %s %s\n", e.ends/time.Second, addr, e.name)
}

// parseEntry refuses a line without its end, whose name may be a part of the true one.
func parseEntry(line string) (e entry, ok bool) {
	fields := strings.Fields(line)
	if len(fields) != 3 || !strings.HasSuffix(line, "\n") {
		return e, false
	}
	seconds, timeErr := strconv.ParseUint(fields[0], 10, 32)
	addr, addrErr := netip.ParseAddr(fields[1])
	e = entry{name: strings.Clone(fields[2]), addr: addr, ends: time.Duration(seconds) * time.Second}
	return e, timeErr == nil && (addrErr == nil || fields[1] == noAddr)
}

func (e entry) lookupAt(now time.Duration) spec.Lookup {
	return spec.Lookup{Name: e.name, Addr: e.addr, Left: max(e.ends-now, 0)}
}
