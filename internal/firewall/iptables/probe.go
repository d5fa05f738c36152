package iptables

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"strconv"

	"nomad-bridge-cni/internal/firewall/nftables"
	"nomad-bridge-cni/internal/model"
)

// Installed reports whether the host has an iptables command.
func Installed() bool {
	_, err := exec.LookPath(Program(model.IPv4))
	return err == nil
}

// Usable reports whether the iptables command can reach and read the tables that
// its backend needs. An error means that this is not known.
func Usable(ctx context.Context) (bool, error) {
	c, err := find(ctx, model.IPv4)
	if err == nil {
		_, err = run(ctx, c.path, c.name, "", "--wait", strconv.Itoa(lockWait), "-t", "nat", "-S", "POSTROUTING")
	}
	if err == nil {
		return Legible(ctx)
	}
	if exit, ok := errors.AsType[*exec.ExitError](err); (ok && exit.Exited()) || absent(model.IPv4, err) {
		return false, nil
	}
	return false, err
}

// Legible reports whether no family's listing has a Fault. An error means that
// this is not known.
func Legible(ctx context.Context) (bool, error) {
	var unknown error
	for _, family := range model.Families {
		var have Listing
		c, err := find(ctx, family)
		if err == nil {
			have, err = c.read(ctx, model.Rules{Chains: []model.SharedChains{{Backend: model.IPTables, Family: family}}})
		}
		if !absent(family, err) {
			unknown = errors.Join(unknown, err)
		}
		if legible := have.Fault() == nil; !legible {
			return false, nil
		}
	}
	return unknown == nil, unknown
}

// List returns all of one family's rules and the variant that holds them. A host
// without that command or family has none, which is no error.
func List(ctx context.Context, family model.Family) (have Listing, variant Variant, err error) {
	c, err := find(ctx, family)
	if err == nil {
		have, err = c.list(ctx)
	}
	if absent(family, err) {
		err = nil
	}
	return have, c.variant, err
}

// absent reports whether a failure to read is because there can be no such rules.
func absent(family model.Family, err error) bool {
	if err == nil {
		return false
	}
	_, ipv6Err := os.Stat("/proc/net/if_inet6")
	return errors.Is(err, errNotInstalled) || nftables.Absent(err) || (family == model.IPv6 && os.IsNotExist(ipv6Err))
}
