package ledger

import (
	"bytes"
	"errors"
	"path/filepath"
	"slices"

	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

func (s Store) ownedPath() string       { return filepath.Join(s.Dir, "claims.json") }
func (s Store) transitPath() string     { return filepath.Join(s.Dir, "transit.json") }
func (s Store) adminChainsPath() string { return filepath.Join(s.Dir, "admin-chains.json") }
func (s Store) sysctlsPath() string     { return filepath.Join(s.Dir, "sysctls.json") }

// Owned returns what we must undo on the host's links, or nil if that has not been stored.
func (s Store) Owned() *model.Owned { return load[model.Owned](s.ownedPath()) }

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
	// These conditions only spare the encoding of what cannot have changed.
	if notes.Owned != nil && notes.Owned != old.Owned {
		err = writeIfChanged(s, s.ownedPath(), old.Owned, notes.Owned)
	}
	if notes.Transit != nil && notes.Transit != old.Transit {
		err = errors.Join(err, writeIfChanged(s, s.transitPath(), old.Transit, notes.Transit))
	}
	if len(old.AdminChains) > 0 || len(notes.AdminChains) > 0 {
		err = errors.Join(err, writeIfChanged(s, s.adminChainsPath(), old.AdminChains, notes.AdminChains))
	}
	return err
}

func writeIfChanged[T any](s Store, path string, old, value T) error {
	data := config.Marshal(value)
	if bytes.Equal(data, config.Marshal(old)) {
		return nil
	}
	return s.Write(path, data)
}

// SysctlChanges returns the sysctls that we have changed, oldest first.
func (s Store) SysctlChanges() []model.SysctlChange {
	return loadOrZero[[]model.SysctlChange](s.sysctlsPath())
}

// AddSysctlChanges stores changes, each in place of any earlier one of its key. It needs the host lock.
func (s Store) AddSysctlChanges(changes []model.SysctlChange) error {
	changedAgain := func(old model.SysctlChange) bool {
		return slices.ContainsFunc(changes, func(c model.SysctlChange) bool { return c.Key == old.Key })
	}
	earlier := slices.DeleteFunc(s.SysctlChanges(), changedAgain)
	return s.Write(s.sysctlsPath(), config.Marshal(slices.Concat(earlier, changes)))
}

// DeleteNotes deletes the Notes, the sysctls' changes and the caches. It needs the host lock.
func (s Store) DeleteNotes() (err error) {
	paths := []string{s.firewalldPath(), s.checkedPath(), s.unstampedPath(), s.adminChainsPath(), s.sysctlsPath(), s.transitPath(), s.ownedPath()}
	for _, path := range paths {
		err = errors.Join(err, s.Remove(path))
	}
	return err
}
