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

// owned is the content of ClaimsFile. A claim is stored before what it names is
// made, and dropped after that is gone, so that none is lost in a crash.
type owned struct {
	Bindings []ownedBinding `json:"bindings,omitempty"`
	Policy   bool           `json:"policy,omitempty"`
}

type ownedBinding struct {
	binding
	// Serves is a subnet whose containers need the binding.
	Serves netip.Prefix `json:"serves"`
}

func loadOwned() (c owned, err error) {
	data, err := os.ReadFile(OwnedFile)
	if errors.Is(err, fs.ErrNotExist) {
		return c, nil
	}
	if err == nil {
		err = json.Unmarshal(data, &c)
	}
	if err != nil {
		return c, fmt.Errorf("read %s: %w; restore it, or delete it to leave the zones' present members to the operator", OwnedFile, err)
	}
	return c, nil
}

func (c owned) store() error {
	dir := filepath.Dir(OwnedFile)
	if len(c.Bindings) == 0 && !c.Policy {
		if err := os.Remove(OwnedFile); !errors.Is(err, fs.ErrNotExist) {
			_ = os.Remove(dir) // it stays if anything else is in it
			return err
		}
		return nil
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return files.Locked{Suffix: ".tmp", Sync: true}.Write(OwnedFile, config.Marshal(c))
}

// OwnsAnything reports whether firewalld's configuration may hold anything of ours.
func OwnsAnything() bool {
	_, err := os.Stat(OwnedFile)
	return err == nil
}
