package doctor

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/conflist"
	"nomad-bridge-cni/internal/hostnet"
	"nomad-bridge-cni/internal/rtnl"
)

// DefaultNomadConfig is where Nomad's packages keep the agent's configuration.
const DefaultNomadConfig = "/etc/nomad.d"

// nomadSetting returns the last value that the agent's configuration gives a key,
// or "". A pattern will do, since the keys that we ask for are unique and plain.
func (x *exam) nomadSetting(key string) (value string) {
	paths := []string{x.NomadConfig}
	entries, _ := os.ReadDir(x.NomadConfig) // it may be one file, or not there
	for _, entry := range entries {
		if extension := filepath.Ext(entry.Name()); extension == ".hcl" || extension == ".json" {
			paths = append(paths, filepath.Join(x.NomadConfig, entry.Name()))
		}
	}
	comments := regexp.MustCompile(`(?m)(^|\s)(#|//).*$|(^|\s)/\*(?s:.*?)\*/`)
	setting := regexp.MustCompile(`\b` + key + `"?\s*[=:]\s*(?:"([^"]*)"|(\w+))`)
	for _, path := range paths {
		if info, err := os.Stat(path); err != nil || !info.Mode().IsRegular() {
			continue
		}
		text, _ := os.ReadFile(path)
		for _, match := range setting.FindAllSubmatch(comments.ReplaceAll(text, nil), -1) {
			value = string(match[1]) + string(match[2])
		}
	}
	return value
}

// checkLinkSpeed looks at the link that Nomad fingerprints.
func (x *exam) checkLinkSpeed() {
	// What tun devices claim on older kernels, and a task's default demand.
	const nominal = 10
	if speed := x.nomadSetting("network_speed"); speed != "" && speed != "0" {
		return
	}
	link, _ := hostnet.Uplink() // checkMTUs reports a failure
	if name := x.nomadSetting("network_interface"); name != "" {
		link, _ = rtnl.Host.LinkNamed(name) // nil for a template, which only Nomad can expand
	}
	if link == nil || hostnet.Speed(link) > nominal {
		return
	}
	claim := "no speed"
	if hostnet.Speed(link) > 0 {
		claim = fmt.Sprintf("%d Mbit/s", hostnet.Speed(link))
	}
	x.report(Finding{Severity: Warning, Code: LinkSpeed, Fix: "set network_speed = 1000, or the real figure, in Nomad's client block",
		Cause: fmt.Sprintf("%s reports %s, so Nomad may refuse to place tasks that ask for mbits", link.Name, claim)})
}

// checkNameCase finds a network that no job can ask for. It leaves alone one that some
// other runtime evidently uses.
func (x *exam) checkNameCase(file *conflist.File) {
	lower, dir := strings.ToLower(file.Name), filepath.Dir(file.Path)
	inUse := slices.ContainsFunc(x.containers, func(c runningContainer) bool { return c.Network == file.Name })
	if lower == file.Name || inUse || (dir == conflist.SharedDir && dir != filepath.Clean(x.nomadSetting("cni_config_dir"))) {
		return
	}
	x.reportIn(file, file.Locate("name"), Finding{Severity: Error, Code: ConflistUnloadable,
		Cause: fmt.Sprintf("Nomad turns a job's network mode to lower case, so it never finds network %q", file.Name),
		Fix:   fmt.Sprintf("name it %q, and restart the agent", lower)})
}
