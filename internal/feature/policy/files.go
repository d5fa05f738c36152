package policy

import (
	"bytes"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"nomad-bridge-cni/internal/host/ledger"
	"nomad-bridge-cni/internal/linux/files"
)

// Files are the feature's files in the ledger. docs/records.md describes them.
//
// Each has a spare on disk, which is read only if the file itself is lost or damaged. A spare's name
// starts with the boot's ID, so it too ends with the kernel state that it describes. No change fails
// for want of a spare.
type Files struct{ store ledger.Store }

// FilesIn returns the feature's files in a ledger.
func FilesIn(store ledger.Store) Files { return Files{store} }

// The directories do not exist until a realm has been stored.
func (f Files) dir() string      { return filepath.Join(f.store.Dir, "policies") }
func (f Files) spareDir() string { return filepath.Join(f.store.DurableDir(), "policies") }

func (f Files) path(name string) string      { return filepath.Join(f.dir(), name) }
func (f Files) sparePath(name string) string { return filepath.Join(f.spareDir(), bootPrefix()+name) }

// endOfBoot ends the boot's ID in the name of a spare.
const endOfBoot = "_"

var bootPrefix = sync.OnceValue(func() string {
	id, _ := files.ReadRaw("/proc/sys/kernel/random/boot_id") // Without it, a policy outlasts a reboot.
	return ledger.HashedName(string(id)) + endOfBoot
})

// names lists, each once, the files that end in suffix and that exist or have a spare.
func (f Files) names(suffix string) (map[string]bool, error) {
	own, err := files.Names(f.dir())
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return nil, f.store.IOError(err)
	}
	spares, _ := files.Names(f.spareDir()) // What cannot be listed cannot stand in either.
	names := map[string]bool{}
	for _, name := range append(own, spares...) {
		if _, rest, isSpare := strings.Cut(name, endOfBoot); isSpare {
			name = rest
		}
		if strings.HasSuffix(name, suffix) {
			names[name] = true
		}
	}
	return names, nil
}

// write gives a file and its spare this content. It needs the host lock.
func (f Files) write(name string, data []byte) error {
	if err := f.replace(f.path(name), data); err != nil {
		return err
	}
	if err := f.replace(f.sparePath(name), data); err != nil {
		// The old spare must go: it would bring back an earlier state. Deleting it may also make room for the new one.
		_ = f.store.Remove(f.sparePath(name))
		_ = f.replace(f.sparePath(name), data)
	}
	return nil
}

func (f Files) replace(path string, data []byte) error {
	old, err := files.ReadRaw(path)
	if err == nil && bytes.Equal(old, data) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
		return f.store.IOError(err)
	}
	return f.store.Write(path, data)
}

// remove deletes a file and its spare. While the spare cannot be deleted the file stays, or the spare
// would take its place. It needs the host lock.
func (f Files) remove(name string) error {
	_ = f.store.Remove(f.sparePath(name)) // On a read-only disk this fails even if there is none.
	_, err := os.Lstat(f.sparePath(name))
	if spareStays := err == nil; spareStays {
		return nil
	}
	_ = os.Remove(f.spareDir()) // This fails unless it is empty.
	return f.store.Remove(f.path(name))
}

// removeOldSpares deletes those of earlier boots, as far as it can.
func (f Files) removeOldSpares() {
	spares, _ := files.Names(f.spareDir())
	for _, name := range spares {
		if !strings.HasPrefix(name, bootPrefix()) {
			_ = os.Remove(filepath.Join(f.spareDir(), name))
		}
	}
}
