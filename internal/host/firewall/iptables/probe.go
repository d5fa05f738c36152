package iptables

import (
	"context"
	"errors"
	"os"
	"os/exec"
	"strconv"
	"strings"

	"nomad-bridge-cni/internal/host/firewall"
	"nomad-bridge-cni/internal/linux/nft"
	"nomad-bridge-cni/internal/model"
)

// Installed reports whether the host has an iptables command.
func Installed() bool {
	_, err := exec.LookPath(Program(model.IPv4))
	return err == nil
}

var errNoExtensions = errors.New(`the kernel lacks its extensions; ` +
	`install them (on RHEL, kernel-modules-extra), or set "backend": "nftables"`)

// TakesExtensions reports whether the host has an iptables command that can write our rules,
// as far as that is known.
func TakesExtensions(ctx context.Context) bool {
	c, err := find(ctx, model.IPv4)
	return !errors.Is(err, errNotInstalled) && !c.lacksExtensions(ctx)
}

// lacksExtensions reports whether the kernel is known to refuse every rule with a match or a
// target of iptables, as RHEL 10 does without nft_compat. Listings and bare chains work even
// there. So it asks whether a rule exists, which changes nothing, and reads the complaint.
func (c command) lacksExtensions(ctx context.Context) bool {
	if c.variant != NFT {
		return false // On such a kernel the legacy variant would have no tables either.
	}
	_, err := run(ctx, c.path, c.name, "", "-C", "FORWARD", "-m", "comment", "--comment", "probe", "-m", "conntrack", "--ctstate", "DNAT")
	return err != nil && (strings.Contains(err.Error(), "missing kernel module") || strings.Contains(err.Error(), "Couldn't load match"))
}

// Usable reports whether the iptables command can read and write the tables that
// its backend needs. An error means that this is not known.
func Usable(ctx context.Context) (bool, error) {
	c, err := find(ctx, model.IPv4)
	if err == nil {
		_, err = run(ctx, c.path, c.name, "", "--wait", strconv.Itoa(lockWait), "-t", "nat", "-S", "POSTROUTING")
	}
	if err == nil && c.lacksExtensions(ctx) {
		return false, nil
	}
	if err == nil {
		return Legible(ctx)
	}
	exit, ran := errors.AsType[*exec.ExitError](err)
	refused := ran && exit.Exited()
	if refused || absent(model.IPv4, err) {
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
			rules := model.Rules{Chains: []model.SharedChains{{Backend: model.IPTables, Family: family}}}
			have, err = c.read(ctx, firewall.Target{Rules: rules}, nil)
		}
		if !absent(family, err) {
			unknown = errors.Join(unknown, err)
		}
		legible := have.Fault() == nil
		if !legible {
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
	noCommand := errors.Is(err, errNotInstalled) || errors.Is(err, errNoExtensions)
	return noCommand || nft.Absent(err) || (family == model.IPv6 && os.IsNotExist(ipv6Err))
}
