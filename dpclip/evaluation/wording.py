from dpclip.evaluation.assessment import describe as describe
from dpclip.evaluation.assessment import verdict as verdict
