package cluster

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"nomad-bridge-cni/internal/feature/cluster/topology"
	"nomad-bridge-cni/internal/linux/files"
)

// StatusDir has a file for each network that an agent has followed since boot. They are for
// programs that do not talk to Nomad, and are up to date only while the agent runs.
const StatusDir = "/run/nomad-bridge-agent"

// Status is what the agent says about one network.
type Status struct {
	Network string `json:"network"`
	// Joined means that this node has its subnets.
	Joined bool `json:"joined"`
	// Changed is when anything else in the status last changed.
	Changed  time.Time          `json:"changed"`
	Problems []topology.Problem `json:"problems"`
}

func statusPath(network string) string { return filepath.Join(StatusDir, network+".json") }

// ReadStatus returns a network's status, or nil if no agent has written one.
func ReadStatus(network string) (*Status, error) {
	data, err := os.ReadFile(statusPath(network))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	status := new(Status)
	if err := json.Unmarshal(data, status); err != nil {
		return nil, fmt.Errorf("%s: %w", statusPath(network), err)
	}
	return status, nil
}

// Write replaces the network's file.
func (s Status) Write() error {
	data, err := json.Marshal(s)
	if err != nil {
		return err
	}
	if err := os.MkdirAll(StatusDir, 0o700); err != nil {
		return err
	}
	return files.Locked{Suffix: ".tmp"}.Write(statusPath(s.Network), data)
}

// RemoveStatus deletes the network's file.
func RemoveStatus(network string) error { return os.RemoveAll(statusPath(network)) }
