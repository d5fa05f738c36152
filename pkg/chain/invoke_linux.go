package chain

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/containernetworking/cni/pkg/types"
	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/pkg/result"
)

// verb is a CNI command and the version that introduced it.
type verb struct{ name, since string }

var (
	verbAdd     = verb{"ADD", "0.3.0"}
	verbDel     = verb{"DEL", "0.3.0"}
	verbVersion = verb{"VERSION", "0.3.0"}
	verbCheck   = verb{"CHECK", "0.4.0"}
	verbGC      = verb{"GC", "1.1.0"}
	verbStatus  = verb{"STATUS", "1.1.0"}
)

// Supported asks a plugin for the specification versions that it speaks.
func (r *Runner) Supported(ctx context.Context, pluginType string) ([]string, error) {
	step := Step{Type: pluginType, Config: json.RawMessage("{}")}
	out, err := r.call(ctx, verbVersion, step, nil, r.Version)
	if err != nil {
		return nil, err
	}
	var info struct {
		SupportedVersions []string `json:"supportedVersions"`
	}
	if err := json.Unmarshal(out, &info); err != nil {
		return nil, stepError(verbVersion, step, err)
	}
	return info.SupportedVersions, nil
}

// invoke calls one plugin in a version that it accepts. A plugin too old for
// the verb is skipped. Versions are asked for only after a refusal, because the
// question costs a process.
func (r *Runner) invoke(ctx context.Context, v verb, step Step, prev *current.Result) ([]byte, error) {
	if r.Version < v.since {
		return nil, nil
	}
	out, err := r.call(ctx, v, step, prev, r.Version)
	// A plugin that predates the verb complains of its environment instead.
	refusals := []uint{types.ErrIncompatibleCNIVersion, types.ErrUnknownContainer, types.ErrInvalidEnvironmentVariables}
	if refusal, ok := errors.AsType[*types.Error](err); !ok || !slices.Contains(refusals, refusal.Code) {
		return out, err
	}
	supported, probeErr := r.Supported(ctx, step.Type)
	version := nearest(r.Version, supported)
	switch {
	case probeErr != nil || version == "" || version == r.Version:
		return nil, err
	case version < v.since:
		return nil, nil
	}
	return r.call(ctx, v, step, prev, version)
}

// nearest returns the newest supported version up to want, else the oldest.
func nearest(want string, supported []string) string {
	best := ""
	for _, v := range Versions() {
		if slices.Contains(supported, v) && (best == "" || v <= want) {
			best = v
		}
	}
	return best
}

func (r *Runner) call(ctx context.Context, v verb, step Step, prev *current.Result, version string) ([]byte, error) {
	keys := map[string]json.RawMessage{"cniVersion": json.RawMessage(strconv.Quote(version))}
	if prev != nil {
		encoded, err := result.Encode(prev, version)
		if err != nil {
			return nil, stepError(v, step, err)
		}
		keys["prevResult"] = encoded
	}
	stdin, err := withKeys(step.Config, keys)
	if err != nil {
		return nil, stepError(v, step, err)
	}
	var out []byte
	if e := r.claim(v, step); e != nil {
		out, err = e.finish(ctx, stdin)
	} else {
		out, err = r.execute(ctx, v, step, bytes.NewReader(stdin))
	}
	if err != nil {
		return nil, stepError(v, step, err)
	}
	return out, nil
}

// withKeys sets keys in a JSON object and leaves the other values untouched,
// large numbers included.
func withKeys(object json.RawMessage, keys map[string]json.RawMessage) (json.RawMessage, error) {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(object, &fields); err != nil {
		return nil, err
	}
	if fields == nil {
		return nil, errors.New("configuration is null")
	}
	maps.Copy(fields, keys)
	return json.Marshal(fields)
}

func stepError(v verb, step Step, err error) error {
	return fmt.Errorf("delegate %s: %s: %w", step.Type, v.name, err)
}
