package doctor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"nomad-bridge-cni/internal/core/survey"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/internal/nomad/conflist"
	"nomad-bridge-cni/pkg/chain"
)

// program is what a plugin says of itself.
type program struct {
	path     string
	versions []string
	// findErr is why there is no such plugin, and runErr why it gave no answer.
	findErr, runErr error
}

// checkDelegates asks each plugin that a conflist needs for its versions.
func checkDelegates(ctx context.Context, x *survey.Survey) {
	if x.RequirePluginDirs() != nil {
		return // The directories are only a guess, so a plugin that is missing there proves nothing.
	}
	programs := map[string]program{}
	check := func(file *conflist.File, name string, wrapped bool) {
		if _, asked := programs[name]; !asked {
			programs[name] = askProgram(ctx, x, name)
		}
		if f, faulty := programs[name].judge(name, file.CNIVersion, wrapped); faulty {
			x.ReportIn(file, conflist.Position{}, f)
		}
	}
	// These are the plugins that the runtime calls, with their IPAM plugins.
	for _, file := range x.Files {
		if !file.InForce() {
			continue
		}
		for _, plugin := range file.Plugins {
			if plugin.Type() == config.PluginName {
				checkInstalled(x, file)
				continue
			}
			check(file, plugin.Type(), false)
			if ipam := conflist.IPAMOf(plugin).Type(); ipam != "" {
				check(file, ipam, false)
			}
		}
	}
	// These are the plugins that we call.
	for _, n := range x.Networks {
		checkBuiltin(x, n)
		if n.Stock {
			continue
		}
		for _, program := range n.Programs() {
			check(n.File, program.Name, true)
		}
	}
}

// checkBuiltin names the keys for which entries go to their stock plugins after all.
func checkBuiltin(x *survey.Survey, n survey.Network) {
	for i := range n.Config.Delegates {
		d := &n.Config.Delegates[i]
		if field := n.Unimplemented(d); field != "" {
			x.ReportIn(n.File, n.Locate(field), survey.Finding{
				Severity: survey.Warning,
				Code:     survey.NotBuiltin,
				Cause:    field + ": the builtin driver does not implement this, so the entry goes to the stock " + d.Type + " plugin",
				Fix:      "remove the key if you can do without it, and otherwise keep that plugin installed",
			})
		}
	}
}

// checkInstalled looks for this plugin itself. It cannot use chain.Find, which passes over the running program.
func checkInstalled(x *survey.Survey, file *conflist.File) {
	installed := slices.ContainsFunc(x.PluginDirs, func(dir string) bool {
		info, err := os.Stat(filepath.Join(dir, config.PluginName))
		return err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0
	})
	if installed {
		return
	}
	self, _ := os.Executable()
	from := cmp.Or(self, config.PluginName)
	to := filepath.Join(x.PluginDirs[0], config.PluginName)
	x.ReportIn(file, conflist.Position{}, survey.Finding{
		Severity: survey.Error,
		Code:     survey.DelegateMissing,
		Cause:    fmt.Sprintf("no plugin %q in %s", config.PluginName, strings.Join(x.PluginDirs, ", ")),
		Fix:      fmt.Sprintf("install -D %s %s", conflist.Quote(from), conflist.Quote(to)),
	})
}

func askProgram(ctx context.Context, x *survey.Survey, name string) (p program) {
	const patience = 10 * time.Second
	p.path, p.findErr = chain.Find(name, x.PluginDirs)
	if p.findErr != nil {
		return p
	}
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	runner := &chain.Runner{Path: x.PluginDirs, Version: slices.Max(chain.Versions()), Env: x.Host.Plugins.Env}
	p.versions, p.runErr = runner.Supported(ctx, name)
	return p
}

// judge returns what is wrong with a plugin for a conflist of some version. wrapped means
// that we call it. We can fall back to an older version, and a runtime cannot.
func (p program) judge(name, version string, wrapped bool) (f survey.Finding, faulty bool) {
	upgrade := "install a current release of " + name + " as " + p.path
	switch {
	case p.findErr != nil:
		return survey.Finding{
			Severity: survey.Error,
			Code:     survey.DelegateMissing,
			Cause:    cmp.Or(errors.Unwrap(p.findErr), p.findErr).Error(),
			Fix: "install it there (the stock ones come in the cni-plugins release), " +
				"or add its directory to Nomad's cni_path; CNI_PATH, if set, must be the same",
		}, true
	case p.runErr != nil:
		return survey.Finding{
			Severity: survey.Error,
			Code:     survey.DelegateMissing,
			Cause:    p.path + " does not run: " + cnierr.Message(p.runErr),
			Fix:      upgrade,
		}, true
	case version == "" || slices.Contains(p.versions, version):
		return survey.Finding{}, false
	}
	f = survey.Finding{
		Severity: survey.Error,
		Code:     survey.DelegateOld,
		Cause:    fmt.Sprintf("%s speaks CNI %s, and the conflist asks for %s", p.path, strings.Join(p.versions, ", "), version),
		Fix:      upgrade,
	}
	if wrapped && slices.ContainsFunc(chain.Versions(), func(v string) bool { return slices.Contains(p.versions, v) }) {
		f.Severity = survey.Warning
		f.Cause += ", so each call is made again in a version that it knows"
	}
	return f, true
}
