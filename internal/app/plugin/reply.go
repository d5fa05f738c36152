package plugin

import (
	"context"
	"encoding/json"
	"slices"

	current "github.com/containernetworking/cni/pkg/types/100"

	"nomad-bridge-cni/internal/core/attach"
	"nomad-bridge-cni/internal/model/cnierr"
	"nomad-bridge-cni/internal/model/config"
	"nomad-bridge-cni/pkg/chain"
	"nomad-bridge-cni/pkg/result"
)

// reply prints the outcome of a call and returns the exit status.
func (p Process) reply(command config.Command, input, output []byte, err error) (status int) {
	if err != nil {
		output = errorDocument(command, input, err)
		status = 1
	}
	if len(output) > 0 {
		if _, err := p.Stdout.Write(append(output, '\n')); err != nil {
			return 1
		}
	}
	return status
}

// deliverer returns the way to print an ADD's result. If the runtime does not read it
// in time, the ADD is still rolled back.
func (p Process) deliverer(ctx context.Context, version string) attach.Deliver {
	return func(res *current.Result) error {
		output, err := result.Encode(res, version)
		if err != nil {
			return err
		}
		written := make(chan error, 1)
		go func() {
			_, err := p.Stdout.Write(append(output, '\n'))
			written <- err
		}()
		select {
		case err = <-written:
		case <-ctx.Done():
			err = context.Cause(ctx)
		}
		if err != nil {
			return cnierr.IO.Errorf("print the result: %w", err)
		}
		return nil
	}
}

// replyVersion returns the version that the caller speaks, or else our newest.
func replyVersion(input []byte) string {
	var doc struct {
		CNIVersion string `json:"cniVersion"`
	}
	versions := chain.Versions()
	if json.Unmarshal(input, &doc) == nil && slices.Contains(versions, doc.CNIVersion) {
		return doc.CNIVersion
	}
	return versions[len(versions)-1]
}

func versionDocument(input []byte) []byte {
	return config.Marshal(struct {
		CNIVersion        string   `json:"cniVersion"`
		SupportedVersions []string `json:"supportedVersions"`
	}{replyVersion(input), chain.Versions()})
}

func errorDocument(command config.Command, input []byte, err error) []byte {
	message := cnierr.Message(err)
	if command == config.Del {
		message = cnierr.TeardownMessage(err)
	}
	return config.Marshal(struct {
		CNIVersion string      `json:"cniVersion"`
		Code       cnierr.Code `json:"code"`
		Msg        string      `json:"msg"`
	}{replyVersion(input), cnierr.CodeOf(err), message})
}
