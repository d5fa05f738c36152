// Package seams tests, from the source, that the core knows no feature. TestPluginWithNoFeature in
// test/integration runs the plugin that featureless/ builds.
package seams
