package setup

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/app/doctor/finding"
	"nomad-bridge-cni/internal/app/doctor/survey"
	"nomad-bridge-cni/internal/feature/dropin"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// CheckDropIn finds out whether Nomad's bridge mode reaches this binary. It returns the
// drop-in's directory if so.
func CheckDropIn(x *survey.Survey) (inEffect string) {
	used, err := dropin.UsedPath(x.Host.Store)
	x.Failed("read the records", err)
	path, source := x.PluginDirs, "CNI_PATH, and no cni_path is set in "+strings.Join(x.NomadPaths, " or ")+" (see --nomad-config)"
	// Nomad's own setting decides what it runs, whatever CNI_PATH this command was given.
	if len(x.Nomad.CNIPath) > 0 {
		path, source = x.Nomad.CNIPath, "cni_path"
	} else if len(used) > 0 {
		path = used // what the runtime really passed
	}
	candidates := slices.Concat(path, []string{dropin.DefaultDir}, used)
	installed := slices.IndexFunc(candidates, func(dir string) bool {
		return slices.ContainsFunc(dropin.Steps, func(name string) bool { return dropin.Linked(filepath.Join(dir, name)) })
	})
	fault := func(severity finding.Severity, fix, format string, args ...any) {
		x.Report(finding.Finding{Severity: severity, Code: finding.DropIn, Cause: fmt.Sprintf(format, args...), Fix: fix})
	}
	if installed < 0 {
		if len(used) > 0 {
			fault(finding.Error, finding.Command("drop-in remove"), "the drop-in's links are gone, but its containers were not handed to the stock plugins")
		}
		return ""
	}

	dir := candidates[installed]
	first := slices.IndexFunc(path, func(d string) bool {
		_, err := os.Lstat(filepath.Join(d, config.TypeBridge))
		return err == nil
	})
	_, realErr := dropin.Real(config.TypeBridge, path)
	settings := dropin.ReadSettings()
	switch missing := dropin.Missing(dir); {
	case len(missing) > 0:
		fault(finding.Error, x.CommandOnNomad("drop-in install "+conflist.Quote(dir)), "the drop-in in %s has no working link for %s", dir, strings.Join(missing, ", "))
	case x.RequireNomad("cni_path") != nil:
		// CheckNomadConfig has said why the order of the directories is unknown.
	case first < 0 || path[first] != dir:
		stock := slices.DeleteFunc(slices.Clone(path), func(d string) bool { return d == dir })
		fault(finding.Warning, fmt.Sprintf("set cni_path = %q in Nomad's client block, and restart Nomad", strings.Join(append([]string{dir}, stock...), ":")),
			"the drop-in in %s is not in effect, because it is not first in %s", dir, source)
	case realErr != nil && !settings.Builtin:
		fault(finding.Error, "add the stock plugins' directory to cni_path, after "+dir, "the drop-in has no stock plugins to call")
	default:
		inEffect = dir
	}
	if settings.Err != nil {
		fault(finding.Error, "correct "+dropin.SettingsFile, "%s", cnierr.Message(settings.Err))
	} else if name := settings.MTUFrom; name != "" {
		if link, err := rtnl.Host.LinkNamed(name); link == nil && err == nil {
			fault(finding.Error, "bring it up, or name another", "%s: mtuFrom: this host has no link %q", dropin.SettingsFile, name)
		}
	}
	return inEffect
}
