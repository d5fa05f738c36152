package sysctl

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model"
	"nomad-bridge-cni/internal/model/config"
)

// Module is a kernel module, which may also be built in.
type Module string

// The modules that networks rely on.
const (
	Bridge          Module = "bridge"
	BridgeNetfilter Module = "br_netfilter"
	Veth            Module = "veth"
	Macvlan         Module = "macvlan"
	IPvlan          Module = "ipvlan"
	VLAN            Module = "8021q"
	Conntrack       Module = "nf_conntrack"
	NAT             Module = "nf_nat"
	NFTables        Module = "nf_tables"
	Clsact          Module = "sch_ingress"
	BPFClassifier   Module = "cls_bpf"
	XFRM            Module = "xfrm_user"
)

// ModuleState says whether the running kernel has a module.
type ModuleState string

// The states of a module.
const (
	Present ModuleState = "present"
	// Unloaded is installed, and can be loaded.
	Unloaded ModuleState = "unloaded"
	Missing  ModuleState = "missing"
	// Unknown may be built in: nothing on this host says.
	Unknown ModuleState = "unknown"
)

// State looks for the module without causing it to be loaded.
func (m Module) State() ModuleState {
	present, certain := m.probe()
	if present {
		return Present
	}
	var host unix.Utsname
	_ = unix.Uname(&host) // it cannot fail
	dir := filepath.Join("/lib/modules", unix.ByteSliceToString(host.Release[:]))
	builtIn, builtInErr := m.listedIn(filepath.Join(dir, "modules.builtin"))
	installed, installedErr := m.listedIn(filepath.Join(dir, "modules.dep"))
	switch {
	case builtIn:
		return Present
	case installed:
		return Unloaded
	case certain || (builtInErr == nil && installedErr == nil):
		return Missing
	}
	return Unknown
}

// probe asks the kernel. A built-in module without parameters is not in
// /sys/module, so only some absences are certain.
func (m Module) probe() (present, certain bool) {
	switch {
	case exists("/sys/module/" + string(m)):
		return true, true
	case m == BridgeNetfilter:
		return exists("/proc/sys/net/bridge"), true
	case m == VLAN:
		return knowsLinkKind("vlan")
	case slices.Contains([]Module{Conntrack, NAT, NFTables, Clsact, BPFClassifier, XFRM}, m):
		return false, false
	}
	return knowsLinkKind(string(m)) // every other module has the name of the links that it makes
}

func exists(path string) bool {
	_, err := os.Stat(path)
	return err == nil
}

// knowsLinkKind lists the links of a kind. The kernel ignores the filter if it
// does not know the kind, and then lists lo as well.
func knowsLinkKind(kind string) (known, certain bool) {
	links, err := rtnl.Host.LinksOfKind(kind)
	if err != nil {
		return false, false
	}
	listsLoopback := slices.ContainsFunc(links, func(l model.Link) bool { return l.Index == rtnl.LoopbackIndex })
	return !listsLoopback, true
}

// listedIn reports whether one of depmod's index files names the module.
func (m Module) listedIn(index string) (bool, error) {
	data, err := os.ReadFile(index)
	for line := range strings.Lines(string(data)) {
		path, _, _ := strings.Cut(line, ".ko")
		if strings.ReplaceAll(filepath.Base(path), "-", "_") == string(m) {
			return true, nil
		}
	}
	return false, err
}

// Load runs modprobe, which also honours the operator's options and blacklist.
func (m Module) Load(ctx context.Context) error {
	cmd := exec.CommandContext(ctx, "modprobe", string(m))
	cmd.WaitDelay = time.Second
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("modprobe %s: %w: %s", m, err, bytes.TrimSpace(out))
	}
	if present, certain := m.probe(); certain && !present {
		return fmt.Errorf("modprobe %s did not load it; look for its name in /etc/modprobe.d", m)
	}
	return nil
}

// GuardModules returns those of the guards that outlast a flush of the firewall. A network works
// without them, unless they are among its NeededModules.
func GuardModules() []Module { return []Module{Clsact, BPFClassifier} }

// NeededModules returns the modules without which a network cannot work.
func NeededModules(cfg *config.Network) []Module {
	byType := map[string][]Module{
		config.TypeBridge: {Bridge, Veth}, config.TypePTP: {Veth},
		config.TypeMacvlan: {Macvlan}, config.TypeIPvlan: {IPvlan}, config.TypeVLAN: {VLAN},
	}
	modules := []Module{Conntrack, NAT}
	if cfg.Backend == model.NFTables || cfg.Kernel.NFTables {
		modules = append(modules, NFTables)
	}
	for _, kind := range cfg.Kernel.LinkKinds {
		modules = append(modules, Module(kind))
	}
	for _, d := range cfg.Delegates {
		modules = append(modules, byType[d.Type]...)
	}
	firewall := cfg.Find(config.TypeFirewall)
	filtersBridge := cfg.Kernel.BridgeFilter || (firewall != nil && firewall.Firewall.FiltersNeighbours)
	if filtersBridge && slices.Contains(modules, Bridge) {
		modules = append(modules, BridgeNetfilter)
	}
	if cfg.Kernel.Guards {
		modules = append(modules, GuardModules()...)
	}
	hasPTP := slices.ContainsFunc(cfg.Delegates, func(d config.Delegate) bool { return d.Type == config.TypePTP })
	if cfg.Kernel.Guards && hasPTP {
		modules = append(modules, XFRM)
	}
	slices.Sort(modules)
	return slices.Compact(modules)
}
