package firewalld

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"net/netip"
	"os"
	"path/filepath"

	"nomad-bridge-cni/internal/linux/files"
	"nomad-bridge-cni/internal/model/config"
)

// OwnedFile lists what we have put in firewalld's configuration, where nothing tells
// it from the operator's. It is on disk because that outlasts a reboot. It exists only
// while there is something.
const OwnedFile = "/var/lib/nomad-bridge-cni/firewalld.json"

// owned is the content of OwnedFile. An entry is stored before what it names is
// made, and dropped after that is gone, so that a crash makes us forget nothing.
type owned struct {
	Bindings []ownedBinding `json:"bindings,omitempty"`
	Policy   bool           `json:"policy,omitempty"`
}

type ownedBinding struct {
	binding
	// Serves is a subnet whose containers need the binding.
	Serves netip.Prefix `json:"serves"`
}

func loadOwned() (o owned, err error) {
	data, err := os.ReadFile(OwnedFile)
	if errors.Is(err, fs.ErrNotExist) {
		return o, nil
	}
	if err == nil {
		err = json.Unmarshal(data, &o)
	}
	if err != nil {
		return o, fmt.Errorf("read %s: %w; restore it, or delete it to leave the zones' present members to the operator", OwnedFile, err)
	}
	return o, nil
}

func (o owned) store() error {
	dir := filepath.Dir(OwnedFile)
	if len(o.Bindings) == 0 && !o.Policy {
		if err := os.Remove(OwnedFile); !errors.Is(err, fs.ErrNotExist) {
			_ = os.Remove(dir) // The folder stays if anything else is in it.
			return err
		}
		return nil
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return files.Locked{Suffix: ".tmp", Sync: true}.Write(OwnedFile, config.Marshal(o))
}

// OwnsAnything reports whether firewalld's configuration may hold anything of ours.
func OwnsAnything() bool {
	_, err := os.Stat(OwnedFile)
	return err == nil
}
