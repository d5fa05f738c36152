package ledger

import (
	"bytes"
	"errors"
	"path/filepath"
	"slices"
	"time"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// FirewalldCache is a cache that spares a call from asking firewalld: when its table was this
// Instance, it held this Zoning.
type FirewalldCache struct {
	Instance uint64       `json:"instance"`
	Zoning   model.Zoning `json:"zoning"`
	// RetryAt is set if firewalld failed instead. It is the time from boot before which
	// an ADD or DEL does not wait for it again.
	RetryAt time.Duration `json:"retryAt,omitempty"`
}

func (s Store) zonedPath() string { return filepath.Join(s.Dir, "firewalld.json") }

// FirewalldLock returns the path of the lock over changes to firewalld.
func (s Store) FirewalldLock() string { return filepath.Join(s.Dir, "firewalld.lock") }

// FirewalldCache returns the zero value if there is none.
func (s Store) FirewalldCache() FirewalldCache { return loadOrZero[FirewalldCache](s.zonedPath()) }

// PutFirewalldCache needs the firewalld lock.
func (s Store) PutFirewalldCache(z FirewalldCache) error {
	return s.Write(s.zonedPath(), config.Marshal(z))
}

func (s Store) adminChainsPath() string { return filepath.Join(s.Dir, "admin-chains.json") }

func (s Store) transitPath() string { return filepath.Join(s.Dir, "transit.json") }

// Notes returns what the ledger remembers of the host.
func (s Store) Notes() model.Notes {
	return model.Notes{
		Owned:       s.Owned(),
		Transit:     load[model.TransitNote](s.transitPath()),
		AdminChains: loadOrZero[[]model.AdminChain](s.adminChainsPath()),
	}
}

// PutNotes stores those of the notes that differ from old, which must be what is stored. It needs
// the host lock.
func (s Store) PutNotes(old, notes model.Notes) (err error) {
	put := func(path string, before, after []byte) {
		if !bytes.Equal(before, after) {
			err = errors.Join(err, s.Write(path, after))
		}
	}
	if notes.Owned != nil && notes.Owned != old.Owned {
		put(s.ownedPath(), config.Marshal(old.Owned), config.Marshal(notes.Owned))
	}
	if notes.Transit != nil && notes.Transit != old.Transit {
		put(s.transitPath(), config.Marshal(old.Transit), config.Marshal(notes.Transit))
	}
	if len(old.AdminChains)+len(notes.AdminChains) > 0 {
		put(s.adminChainsPath(), config.Marshal(old.AdminChains), config.Marshal(notes.AdminChains))
	}
	return err
}

func (s Store) switchedPath() string { return filepath.Join(s.Dir, "sysctls.json") }

// SysctlChanges returns the sysctls that we have changed, in that order.
func (s Store) SysctlChanges() []model.SysctlChange {
	return loadOrZero[[]model.SysctlChange](s.switchedPath())
}

// AddSysctlChanges needs the host lock.
func (s Store) AddSysctlChanges(more []model.SysctlChange) error {
	earlier := slices.DeleteFunc(s.SysctlChanges(), func(old model.SysctlChange) bool {
		return slices.ContainsFunc(more, func(o model.SysctlChange) bool { return o.Key == old.Key })
	})
	return s.Write(s.switchedPath(), config.Marshal(slices.Concat(earlier, more)))
}

// DeleteNotes deletes all that is stored besides networks, attachments and host-side
// links. It needs the host lock.
func (s Store) DeleteNotes() (err error) {
	for _, path := range []string{s.zonedPath(), s.adminChainsPath(), s.switchedPath(), s.transitPath(), s.ownedPath()} {
		err = errors.Join(err, s.Remove(path))
	}
	return err
}

func loadOrZero[T any](path string) (value T) {
	if loaded := load[T](path); loaded != nil {
		return *loaded
	}
	return value
}
