package admin

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/survey"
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
	fault := func(severity survey.Severity, fix, format string, args ...any) {
		x.Report(survey.Finding{Severity: severity, Code: survey.DropIn, Cause: fmt.Sprintf(format, args...), Fix: fix})
	}
	if installed < 0 {
		if len(used) > 0 {
			fault(survey.Error, survey.Command("drop-in remove"), "the drop-in's links are gone, but its containers were not handed to the stock plugins")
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
		fault(survey.Error, x.CommandOnNomad("drop-in install "+conflist.Quote(dir)), "the drop-in in %s has no working link for %s", dir, strings.Join(missing, ", "))
	case x.RequireNomad("cni_path") != nil:
		// CheckNomadConfig has said why the order of the directories is unknown.
	case first < 0 || path[first] != dir:
		stock := slices.DeleteFunc(slices.Clone(path), func(d string) bool { return d == dir })
		fault(survey.Warning, fmt.Sprintf("set cni_path = %q in Nomad's client block, and restart Nomad", strings.Join(append([]string{dir}, stock...), ":")),
			"the drop-in in %s is not in effect, because it is not first in %s", dir, source)
	case realErr != nil && !settings.Builtin:
		fault(survey.Error, "add the stock plugins' directory to cni_path, after "+dir, "the drop-in has no stock plugins to call")
	default:
		inEffect = dir
	}
	if settings.Err != nil {
		fault(survey.Error, "correct "+dropin.SettingsFile, "%s", cnierr.Message(settings.Err))
	} else if name := settings.MTUFrom; name != "" {
		if link, err := rtnl.Host.LinkNamed(name); link == nil && err == nil {
			fault(survey.Error, "bring it up, or name another", "%s: mtuFrom: this host has no link %q", dropin.SettingsFile, name)
		}
	}
	return inEffect
}
