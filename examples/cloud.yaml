# A cluster on AWS that grows with its jobs. This file has not been launched.
# Create its security group and role from cloud-access.yaml, and fill in the capitals.
# Then, from the checkout, with boto3 installed: ray up examples/cloud.yaml
# Nodes take minutes to start, so set cluster.wait = 900 in the job's --config file.
cluster_name: wayfold
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: eu-west-1
  # `ray down` deletes the nodes and their disks, so fetch your runs first.
  cache_stopped_nodes: false
  # Ray copies the private key to the head, so this cluster has a pair of its own.
  key_pair: {key_name: wayfold-cloud}
auth:
  ssh_user: admin

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m7i.xlarge
      ImageId: &image DEBIAN_12_AMI
      BlockDeviceMappings: &disk
        - DeviceName: /dev/xvda
          Ebs: {VolumeSize: 60, Encrypted: true, DeleteOnTermination: true}
      MetadataOptions: &metadata {HttpTokens: required}
      # Without a group on every node type, Ray makes one that opens SSH to the whole internet.
      SecurityGroupIds: &groups [SECURITY_GROUP_ID]
      # Without a profile, Ray gives the head full rights to EC2 and S3. Workers have no role.
      IamInstanceProfile: {Name: wayfold-head}
  worker:
    min_workers: 0
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: c7i.2xlarge
      ImageId: *image
      BlockDeviceMappings: *disk
      MetadataOptions: *metadata
      SecurityGroupIds: *groups
      InstanceMarketOptions: {MarketType: spot}  # Chains and trials outlive a node that is taken back.

# Files are copied before any command runs, so the image must have rsync.
file_mounts:
  # From any folder but the checkout, Ray misses this file and stops before it copies anything.
  ~/.wayfold/source/cluster.exclude: cluster.exclude
  ~/.wayfold/source: .
rsync_filter: [cluster.exclude]

setup_commands:
  - sudo apt-get update && sudo apt-get install -y python3.11-venv
  - python3.11 -m venv ~/.wayfold/venv
  - cd ~/.wayfold/source && ../venv/bin/pip install --constraint constraints.txt . boto3
  - grep -qs .wayfold/venv ~/.bashrc || echo 'PATH=~/.wayfold/venv/bin:$PATH' >> ~/.bashrc
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_USAGE_STATS_ENABLED=0 ray start --address=$RAY_HEAD_IP:6379

# To rsync, a plus means "include". These are wayfold's files, and cluster.exclude stops all others.
# `make manifest` writes the rest of this file.
rsync_exclude: [
  + /LICENSE, + /MANIFEST.in, + /README.md, + /constraints.txt, + /pyproject.toml, + /setup.py,
  + /__init__.py, + /loading.py, + /py.typed,
  + /algorithms/, + /algorithms/__init__.py, + /algorithms/actions.py, + /algorithms/adam.py,
  + /algorithms/batches.py, + /algorithms/cells.py, + /algorithms/changes.py,
  + /algorithms/episodes.py, + /algorithms/frames.py, + /algorithms/kernel_cache.py,
  + /algorithms/kernels.py, + /algorithms/outcomes.py, + /algorithms/spaces.py,
  + /algorithms/automata/, + /algorithms/automata/__init__.py, + /algorithms/automata/agreement.py,
  + /algorithms/automata/alphabet.py, + /algorithms/automata/clustering.py,
  + /algorithms/automata/consistency.py, + /algorithms/automata/discrimination_tree.py,
  + /algorithms/automata/likelihood.py, + /algorithms/automata/outcome_search.py,
  + /algorithms/automata/search.py, + /algorithms/automata/state_merging.py,
  + /algorithms/automata/task_machine.py,
  + /algorithms/control/, + /algorithms/control/__init__.py, + /algorithms/control/agent.py,
  + /algorithms/control/chance.py, + /algorithms/control/counterfactuals.py,
  + /algorithms/control/denoising.py, + /algorithms/control/evaluation.py,
  + /algorithms/control/experiments.py, + /algorithms/control/exploration.py,
  + /algorithms/control/options.py, + /algorithms/control/plan_check.py,
  + /algorithms/control/planning.py, + /algorithms/control/policies.py,
  + /algorithms/control/replay.py, + /algorithms/control/systematic_exploration.py,
  + /algorithms/control/tabular_model.py, + /algorithms/control/transition_log.py,
  + /algorithms/destinations/, + /algorithms/destinations/__init__.py,
  + /algorithms/destinations/batches.py, + /algorithms/destinations/evaluation.py,
  + /algorithms/destinations/features.py, + /algorithms/destinations/model.py,
  + /algorithms/destinations/options.py, + /algorithms/destinations/sharing.py,
  + /algorithms/destinations/steps.py, + /algorithms/destinations/training.py,
  + /algorithms/encoder/, + /algorithms/encoder/__init__.py, + /algorithms/encoder/codec.py,
  + /algorithms/encoder/codes.py, + /algorithms/encoder/contrastive.py,
  + /algorithms/encoder/encoder.py, + /algorithms/encoder/evaluation.py,
  + /algorithms/encoder/gated_cell.py, + /algorithms/encoder/gated_cell_torch.py,
  + /algorithms/encoder/image_network.py, + /algorithms/encoder/image_training.py,
  + /algorithms/encoder/inputs.py, + /algorithms/encoder/match.py, + /algorithms/encoder/memory.py,
  + /algorithms/encoder/observed_switches.py, + /algorithms/encoder/options.py,
  + /algorithms/encoder/preprocessor.py, + /algorithms/encoder/register_memory.py,
  + /algorithms/encoder/register_training.py, + /algorithms/encoder/rounds.py,
  + /algorithms/encoder/soft_bins.py, + /algorithms/encoder/trainer.py,
  + /algorithms/encoder/training.py, + /algorithms/encoder/triplet_loss.py,
  + /algorithms/phmm/, + /algorithms/phmm/__init__.py, + /algorithms/phmm/arrival_counts.py,
  + /algorithms/phmm/arrivals.py, + /algorithms/phmm/beam.py, + /algorithms/phmm/chains.py,
  + /algorithms/phmm/compiling.py, + /algorithms/phmm/emissions.py,
  + /algorithms/phmm/evaluation.py, + /algorithms/phmm/filtering.py,
  + /algorithms/phmm/forecasts.py, + /algorithms/phmm/habits.py, + /algorithms/phmm/histories.py,
  + /algorithms/phmm/initialisation.py, + /algorithms/phmm/journeys.py,
  + /algorithms/phmm/options.py, + /algorithms/phmm/patterns.py, + /algorithms/phmm/posterior.py,
  + /algorithms/phmm/predictive.py, + /algorithms/phmm/return_training.py,
  + /algorithms/phmm/returning.py, + /algorithms/phmm/sampler.py, + /algorithms/phmm/seating.py,
  + /algorithms/phmm/sequences.py, + /algorithms/phmm/sharing.py, + /algorithms/phmm/split_merge.py,
  + /algorithms/phmm/training.py, + /algorithms/phmm/weights.py,
  + /algorithms/privacy/, + /algorithms/privacy/__init__.py, + /algorithms/privacy/attacks.py,
  + /algorithms/privacy/curator.py, + /algorithms/privacy/features.py,
  + /algorithms/privacy/gate.py, + /algorithms/privacy/mechanism.py,
  + /algorithms/privacy/membership.py, + /algorithms/privacy/private_tracks.py,
  + /algorithms/privacy/synthesis.py, + /algorithms/privacy/tables.py,
  + /algorithms/privacy/utility.py,
  + /algorithms/registers/, + /algorithms/registers/__init__.py,
  + /algorithms/registers/candidates.py, + /algorithms/registers/register.py,
  + /algorithms/registers/selection.py,
  + /cli/, + /cli/__init__.py, + /cli/commands.py, + /cli/main.py, + /cli/supervisor.py,
  + /core/, + /core/__init__.py, + /core/checkpointer.py, + /core/display.py, + /core/errors.py,
  + /core/fingerprint.py, + /core/interrupts.py, + /core/options.py, + /core/pages.py,
  + /core/progress.py, + /core/seeds.py, + /core/threads.py, + /core/user_modules.py,
  + /core/templates/, + /core/templates/base.html,
  + /distributed/, + /distributed/__init__.py, + /distributed/chains.py, + /distributed/cluster.py,
  + /distributed/dqn.py, + /distributed/executor.py, + /distributed/expert_actor.py,
  + /distributed/expert_pool.py, + /distributed/filming.py, + /distributed/policy_training.py,
  + /distributed/ppo.py, + /distributed/ray_private.py, + /distributed/retries.py,
  + /distributed/rllib.py, + /distributed/runners.py, + /distributed/runtime.py,
  + /distributed/sac.py, + /distributed/serialisation.py, + /distributed/track_experts.py,
  + /distributed/tune.py, + /distributed/versions.py,
  + /envs/, + /envs/__init__.py, + /envs/arena.py, + /envs/artificial.py, + /envs/carts.py,
  + /envs/city.py, + /envs/clinic.py, + /envs/deadline.py, + /envs/experts.py, + /envs/factory.py,
  + /envs/grid.py, + /envs/office.py, + /envs/pixel_grid.py, + /envs/point_mass.py,
  + /envs/store.py, + /envs/task_grid.py, + /envs/wrappers.py,
  + /experts/, + /experts/__init__.py, + /experts/client.py, + /experts/episode_sources.py,
  + /experts/experience.py, + /experts/expert.py, + /experts/observed_rewards.py,
  + /experts/probes.py, + /experts/reward.py, + /experts/reward_memory.py, + /experts/sketches.py,
  + /experts/worker.py,
  + /movement/, + /movement/__init__.py, + /movement/audit.py, + /movement/describe.py,
  + /movement/destination_model.py, + /movement/diff.py, + /movement/embed.py, + /movement/fit.py,
  + /movement/fit_result.py, + /movement/fit_steps.py, + /movement/flows.py,
  + /movement/forecaster.py, + /movement/journey_routes.py, + /movement/label.py,
  + /movement/membership.py, + /movement/model.py, + /movement/model_file.py,
  + /movement/model_input.py, + /movement/options.py, + /movement/pattern_words.py,
  + /movement/predict.py, + /movement/release.py, + /movement/release_input.py,
  + /movement/sharing.py, + /movement/site_tables.py, + /movement/summarise.py,
  + /movement/watch.py, + /movement/watcher.py,
  + /movement/reports/, + /movement/reports/__init__.py, + /movement/reports/audit.py,
  + /movement/reports/describe.py, + /movement/reports/diff.py, + /movement/reports/embed.py,
  + /movement/reports/fit.py, + /movement/reports/maps.py, + /movement/reports/release.py,
  + /movement/reports/templates/, + /movement/reports/templates/audit.html,
  + /movement/reports/templates/describe.html, + /movement/reports/templates/diff.html,
  + /movement/reports/templates/embed.html, + /movement/reports/templates/embed_real_tracks.html,
  + /movement/reports/templates/embed_shared_tracks.html,
  + /movement/reports/templates/embed_visits.html, + /movement/reports/templates/fixes.html,
  + /movement/reports/templates/movement.html, + /movement/reports/templates/personal.html,
  + /movement/reports/templates/release.html,
  + /rewards/, + /rewards/__init__.py, + /rewards/compare.py, + /rewards/encoding.py,
  + /rewards/export.py, + /rewards/judge.py, + /rewards/options.py, + /rewards/problem.py,
  + /rewards/report.py, + /rewards/results.py, + /rewards/serve.py, + /rewards/startup.py,
  + /rewards/sweep.py, + /rewards/train.py,
  + /rewards/policies/, + /rewards/policies/__init__.py, + /rewards/policies/learner.py,
  + /rewards/policies/network.py, + /rewards/policies/plan.py,
  + /rewards/templates/, + /rewards/templates/agent.html, + /rewards/templates/compare.html,
  + /rewards/templates/export.html, + /rewards/templates/machines.html,
  + /rewards/templates/sweep.html, + /rewards/templates/train.html,
  + /serving/, + /serving/__init__.py, + /serving/connection.py, + /serving/invitations.py,
  + /serving/messages.py, + /serving/server.py, + /serving/server_folder.py, + /serving/session.py,
  + /storage/, + /storage/__init__.py, + /storage/agents.py, + /storage/batches.py,
  + /storage/budget.py, + /storage/checkpoints.py, + /storage/curves.py, + /storage/episode_logs.py,
  + /storage/files.py, + /storage/leftovers.py, + /storage/options.py,
  + /storage/recorded_spaces.py, + /storage/rollouts.py, + /storage/run.py,
  + /storage/run_contents.py, + /storage/run_folder.py, + /storage/tensors.py,
  + /tracks/, + /tracks/__init__.py, + /tracks/csv_escaping.py, + /tracks/database.py,
  + /tracks/options.py, + /tracks/pipeline.py, + /tracks/places.py, + /tracks/stops.py,
  + /tracks/summary.py, + /tracks/support.py, + /tracks/table_files.py, + /tracks/timed_visits.py,
  + /tracks/trips.py, + /tracks/visit_files.py, + /tracks/visit_spec.py, + /tracks/visit_trips.py,
  + /tracks/visits.py,
  + /tracks/geometry/, + /tracks/geometry/__init__.py, + /tracks/geometry/cells.py,
  + /tracks/geometry/window.py, + /tracks/geometry/zone_files.py,
  + /tracks/ingest/, + /tracks/ingest/__init__.py, + /tracks/ingest/checks.py,
  + /tracks/ingest/columns.py, + /tracks/ingest/fixes.py, + /tracks/ingest/load.py,
  + /tracks/ingest/people.py, + /tracks/ingest/pixels.py, + /tracks/ingest/positions.py,
  + /tracks/ingest/rows.py, + /tracks/ingest/saved_reading.py, + /tracks/ingest/site_clock.py,
  + /tracks/ingest/sources.py, + /tracks/ingest/spool.py, + /tracks/ingest/stay_rows.py,
  + /tracks/ingest/time_columns.py, + /tracks/ingest/time_zones.py, + /tracks/ingest/times.py,
  + /tracks/live/, + /tracks/live/__init__.py, + /tracks/live/channels.py,
  + /tracks/live/cleaning.py, + /tracks/live/clock.py, + /tracks/live/cutting.py,
  + /tracks/live/hourly_files.py, + /tracks/live/joining.py, + /tracks/live/messages.py,
  + /tracks/live/state.py, + /tracks/live/stream.py,
  + /tracks/readers/, + /tracks/readers/__init__.py, + /tracks/readers/base.py,
  + /tracks/readers/csv.py, + /tracks/readers/data_frame.py, + /tracks/readers/geolife.py,
  + /tracks/readers/gpx.py, + /tracks/readers/parquet.py, + /tracks/readers/petrack.py,
  + /tracks/readers/registry.py, + /tracks/readers/text_table.py,
  + /tracks/stages/, + /tracks/stages/__init__.py, + /tracks/stages/calibration.py,
  + /tracks/stages/cleaning.py, + /tracks/stages/joining.py, + /tracks/stages/lost_time.py,
  + /tracks/stages/parking.py, + /tracks/stages/places.py, + /tracks/stages/reused_tags.py,
  + /tracks/stages/segmentation.py, + /tracks/stages/sightings.py, + /tracks/stages/smoothing.py,
  + /tracks/stages/stage.py, + /tracks/stages/stays.py, + /tracks/stages/tally.py,
  + /tracks/stages/trip_ends.py,
]
