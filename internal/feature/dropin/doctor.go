package dropin

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/linux/rtnl"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
)

// dropInFault is the kind of every finding about the drop-in. The value is a public promise.
const dropInFault survey.Code = "drop-in"

// Checks finds out whether Nomad's bridge mode reaches this binary.
func (Feature) Checks(x *survey.Survey) survey.Checks {
	return survey.Checks{
		At: map[survey.Stage]func(context.Context){survey.AfterHost: func(context.Context) { checkDropIn(x) }},
	}
}

func checkDropIn(x *survey.Survey) {
	used, err := usedDirs(x.Host.Store)
	x.Failed("read the records", err)
	path := searchPathOf(x, used)
	candidates := slices.Concat(path.dirs, []string{defaultDir}, used)
	installedAt := slices.IndexFunc(candidates, hasAnyLink)
	if installedAt < 0 {
		if len(used) > 0 {
			const cause = "the drop-in's links are gone, but its containers were not handed to the stock plugins"
			reportFault(x, survey.Error, cause, survey.Command("drop-in remove"))
		}
		return
	}
	s := loadSettings(x.Host.Features.Schema())
	checkInEffect(x, candidates[installedAt], path, s)
	checkSettings(x, s)
}

// searchPath is where Nomad looks for its plugins.
type searchPath struct {
	dirs []string
	// source names the setting that dirs come from.
	source string
}

// searchPathOf prefers Nomad's cni_path, then the directories that the runtime has passed to the
// drop-in, and then this command's own.
func searchPathOf(x *survey.Survey, used []string) searchPath {
	// Nomad's own setting decides what it runs, whatever CNI_PATH this command was given.
	if len(x.Nomad.CNIPath) > 0 {
		return searchPath{dirs: x.Nomad.CNIPath, source: "cni_path"}
	}
	source := "CNI_PATH, and no cni_path is set in " + strings.Join(x.NomadPaths, " or ") + " (see --nomad-config)"
	if len(used) > 0 {
		return searchPath{dirs: used, source: source}
	}
	return searchPath{dirs: x.PluginDirs, source: source}
}

func hasAnyLink(dir string) bool {
	return slices.ContainsFunc(stockPlugins, func(name string) bool { return isOurLink(filepath.Join(dir, name)) })
}

func hasBridgePlugin(dir string) bool {
	_, err := os.Lstat(filepath.Join(dir, config.TypeBridge))
	return err == nil
}

// checkInEffect reports why the drop-in in dir is not in effect, or notes that it is.
func checkInEffect(x *survey.Survey, dir string, path searchPath, s settings) {
	missing := missingLinks(dir)
	first := slices.IndexFunc(path.dirs, hasBridgePlugin)
	_, stockErr := findStock(config.TypeBridge, path.dirs)
	switch {
	case len(missing) > 0:
		cause := fmt.Sprintf("the drop-in in %s has no working link for %s", dir, strings.Join(missing, ", "))
		reportFault(x, survey.Error, cause, x.CommandOnNomad("drop-in install "+conflist.Quote(dir)))
	case x.RequireNomad("cni_path") != nil:
		// The check of Nomad's configuration has said why the order of the directories is unknown.
	case first < 0 || path.dirs[first] != dir:
		others := slices.DeleteFunc(slices.Clone(path.dirs), func(other string) bool { return other == dir })
		wanted := strings.Join(append([]string{dir}, others...), ":")
		cause := fmt.Sprintf("the drop-in in %s is not in effect, because it is not first in %s", dir, path.source)
		reportFault(x, survey.Warning, cause, fmt.Sprintf("set cni_path = %q in Nomad's client block, and restart Nomad", wanted))
	case stockErr != nil && !s.builtin():
		reportFault(x, survey.Error, "the drop-in has no stock plugins to call", "add the stock plugins' directory to cni_path, after "+dir)
	case dir != "":
		x.Notes = append(x.Notes, survey.Note{Key: "dropIn", Value: dir, Sentence: "The drop-in in " + dir + " is in effect."})
	}
}

func checkSettings(x *survey.Survey, s settings) {
	if s.err != nil {
		reportFault(x, survey.Error, cnierr.Message(s.err), "correct "+settingsFile)
		return
	}
	if s.parsed.MTUFrom == "" {
		return
	}
	link, err := rtnl.Host.LinkNamed(s.parsed.MTUFrom)
	if link == nil && err == nil {
		cause := fmt.Sprintf("%s: mtuFrom: this host has no link %q", settingsFile, s.parsed.MTUFrom)
		reportFault(x, survey.Error, cause, "bring it up, or name another")
	}
}

func reportFault(x *survey.Survey, severity survey.Severity, cause, fix string) {
	x.Report(survey.Finding{Severity: severity, Code: dropInFault, Cause: cause, Fix: fix})
}
