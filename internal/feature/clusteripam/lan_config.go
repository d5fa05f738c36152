package clusteripam

import (
	"fmt"
	"time"

	"nomad-bridge-cni/internal/host/hostnet"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
)

const (
	// defaultProbeTime is dozens of round trips on a wired LAN, and about what the lease's write takes.
	defaultProbeTime = 10 * time.Millisecond
	maxProbeTime     = time.Second
)

// linkConfig is what the interface plugin's configuration says about the way to the LAN.
type linkConfig struct {
	Type            string `json:"type"`
	Master          string `json:"master"`
	LinkInContainer bool   `json:"linkInContainer"`
	IPAM            struct {
		ProbeTime string `json:"probeTime"`
	} `json:"ipam"`
}

// probeTime returns how long to wait for an answer from the LAN. Beside an error, that is the default.
func (c linkConfig) probeTime() (time.Duration, error) {
	text := c.IPAM.ProbeTime
	if text == "" {
		return defaultProbeTime, nil
	}
	wait, err := time.ParseDuration(text)
	if err != nil || wait < 0 || wait > maxProbeTime {
		fault := cnierr.Config.Errorf(`ipam.probeTime: %.40q is not a time from 0s to %s; write it like "10ms"`, text, maxProbeTime)
		return defaultProbeTime, fault
	}
	return wait, nil
}

// findMaster returns the host's link on which a macvlan or an ipvlan is made, or nil for any other interface.
func (c linkConfig) findMaster() (*model.Link, error) {
	isSublink := c.Type == config.TypeMacvlan || c.Type == config.TypeIPvlan
	if !isSublink || c.LinkInContainer {
		return nil, nil
	}
	if c.Master == "" {
		return hostnet.Uplink()
	}
	master, err := rtnl.Host.LinkNamed(c.Master)
	if master == nil && err == nil {
		return nil, fmt.Errorf("this host has no link %.40q", c.Master)
	}
	return master, err
}
