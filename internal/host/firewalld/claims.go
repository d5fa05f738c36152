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

// ClaimsFile lists what we have put in firewalld's configuration, where nothing tells
// it from the operator's. It is on disk because that outlasts a reboot. It exists only
// while there is something.
const ClaimsFile = "/var/lib/nomad-bridge-cni/firewalld.json"

// claims is the content of ClaimsFile. A claim is stored before what it names is
// made, and dropped after that is gone, so that none is lost in a crash.
type claims struct {
	Bindings []claim `json:"bindings,omitempty"`
	Policy   bool    `json:"policy,omitempty"`
}

type claim struct {
	binding
	// Serves is a subnet whose containers need the binding.
	Serves netip.Prefix `json:"serves"`
}

func loadClaims() (c claims, err error) {
	data, err := os.ReadFile(ClaimsFile)
	if errors.Is(err, fs.ErrNotExist) {
		return c, nil
	}
	if err == nil {
		err = json.Unmarshal(data, &c)
	}
	if err != nil {
		return c, fmt.Errorf("read %s: %w; restore it, or delete it to leave the zones' present members to the operator", ClaimsFile, err)
	}
	return c, nil
}

func (c claims) store() error {
	dir := filepath.Dir(ClaimsFile)
	if len(c.Bindings) == 0 && !c.Policy {
		if err := os.Remove(ClaimsFile); !errors.Is(err, fs.ErrNotExist) {
			_ = os.Remove(dir) // it stays if anything else is in it
			return err
		}
		return nil
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return files.Locked{Suffix: ".tmp", Sync: true}.Write(ClaimsFile, config.Marshal(c))
}

// Claimed reports whether firewalld's configuration may hold anything of ours.
func Claimed() bool {
	_, err := os.Stat(ClaimsFile)
	return err == nil
}
