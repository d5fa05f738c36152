package hostnet

import (
	"bytes"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"time"

	"github.com/vishvananda/netlink/nl"
	"golang.org/x/sys/unix"
)

// Module is a kernel module, which may also be built in.
type Module string

// The modules that networks rely on.
const (
	ModuleBridge          Module = "bridge"
	ModuleBridgeNetfilter Module = "br_netfilter"
	ModuleVeth            Module = "veth"
	ModuleMacvlan         Module = "macvlan"
	ModuleIPvlan          Module = "ipvlan"
	ModuleVLAN            Module = "8021q"
	ModuleConntrack       Module = "nf_conntrack"
	ModuleNAT             Module = "nf_nat"
	ModuleNFTables        Module = "nf_tables"
)

// ModuleState says whether the running kernel has a module.
type ModuleState string

// The states of a module.
const (
	ModulePresent ModuleState = "present"
	// ModuleUnloaded is installed, and can be loaded.
	ModuleUnloaded ModuleState = "unloaded"
	ModuleMissing  ModuleState = "missing"
	// ModuleUnknown may be built in: nothing on this host says.
	ModuleUnknown ModuleState = "unknown"
)

// State looks for the module without causing it to be loaded.
func (m Module) State() ModuleState {
	present, certain := m.probe()
	if present {
		return ModulePresent
	}
	var host unix.Utsname
	_ = unix.Uname(&host) // it cannot fail
	dir := filepath.Join("/lib/modules", unix.ByteSliceToString(host.Release[:]))
	builtIn, builtInErr := m.listedIn(filepath.Join(dir, "modules.builtin"))
	installed, installedErr := m.listedIn(filepath.Join(dir, "modules.dep"))
	switch {
	case builtIn:
		return ModulePresent
	case installed:
		return ModuleUnloaded
	case certain || (builtInErr == nil && installedErr == nil):
		return ModuleMissing
	}
	return ModuleUnknown
}

// probe asks the kernel. A built-in module without parameters is not in
// /sys/module, so only some absences are certain.
func (m Module) probe() (present, certain bool) {
	exists := func(path string) bool { _, err := os.Stat(path); return err == nil }
	switch {
	case exists("/sys/module/" + string(m)):
		return true, true
	case m == ModuleBridgeNetfilter:
		return exists("/proc/sys/net/bridge"), true
	case m == ModuleVLAN:
		return knowsLinkKind("vlan")
	case m == ModuleBridge, m == ModuleVeth, m == ModuleMacvlan, m == ModuleIPvlan:
		return knowsLinkKind(string(m))
	}
	return false, false
}

// knowsLinkKind lists the links of a kind. The kernel ignores the filter if it
// does not know the kind, and then lists lo as well.
func knowsLinkKind(kind string) (known, certain bool) {
	filter := nl.NewRtAttr(unix.IFLA_LINKINFO, nil)
	filter.AddRtAttr(nl.IFLA_INFO_KIND, nl.ZeroTerminated(kind))
	replies, err := request(unix.RTM_GETLINK, unix.NLM_F_DUMP, linkHeader(0), filter)
	for _, reply := range replies {
		if nl.DeserializeIfInfomsg(reply).Index == loopbackIndex {
			return false, true
		}
	}
	return err == nil, err == nil
}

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
